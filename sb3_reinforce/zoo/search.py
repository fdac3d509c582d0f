"""What Optuna searches. ``policy_kwargs`` stay as the hyperparameter file has them."""

from typing import Any


def convert_hyperparams(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters as constructor arguments."""
    arguments = dict(sampled_params)
    arguments["gamma"] = 1 - arguments.pop("one_minus_gamma")
    if "n_steps_pow" in arguments:
        arguments["n_steps"] = 2 ** arguments.pop("n_steps_pow")
    return arguments


def sample_hyperparams(algo: str, fixed: dict[str, Any], trial: Any, *unused: Any) -> dict[str, Any]:
    """One trial's arguments, leaving out any that would conflict with the ``fixed`` ones."""
    online, baseline = algo == "actor_critic", fixed.get("baseline", "value")
    trial.suggest_float("one_minus_gamma", 1e-4, 0.05, log=True)
    trial.suggest_float("ent_coef", 1e-6, 0.05, log=True)
    if fixed.get("natural_gradient"):
        trial.suggest_float("target_kl", 2e-3, 0.1, log=True)
    else:
        trial.suggest_float("learning_rate", *((1e-5, 2e-3) if online else (2e-4, 2e-2)), log=True)
    if algo != "reinforce" and baseline == "value":
        trial.suggest_float("critic_learning_rate", 1e-4, 5e-3 if online else 2e-2, log=True)
    if online and fixed.get("n_steps", 1) == 1:
        trial.suggest_float("actor_lambda", 0, 0.95)
        trial.suggest_float("critic_lambda", 0, 0.95)
    if not (online or fixed.get("n_episodes") or fixed.get("group_size") or baseline in ("leave_one_out", "greedy")):
        trial.suggest_int("n_steps_pow", 7, 12)
    return convert_hyperparams(trial.params)
