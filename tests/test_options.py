"""Every pair of options either works, or is refused at construction with a reason."""

import io
from itertools import combinations

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_reinforce import REINFORCE, ActorCritic, AllActionsPolicyGradient, AverageRewardActorCritic, BaselineREINFORCE
from sb3_reinforce import ObservationNormalizer as Normalizer
from tests.helpers import IMAGE, TWO_FORCES, VECTOR, MaskedWander, OverridingPolicy, Wander, quick, wander, weights

#: "env." and "policy." prefixes go to the env and to policy_kwargs.
OPTIONS = {
    "linear": {"policy": "LinearPolicy"},
    "masks": {"policy": "MaskableMlpPolicy"},
    "lstm": {"policy": "MlpLstmPolicy", "policy.lstm_hidden_size": 4},
    "custom": {"policy": OverridingPolicy},
    "box": {"env.action_space": TWO_FORCES},
    "multi": {"env.action_space": spaces.MultiDiscrete([3, 3])},
    "gsde": {"use_sde": True, "env.action_space": TWO_FORCES},
    "envs": {"env.n_envs": 3},
    "normalizer": {"policy.features_extractor_class": Normalizer},
    "rmsprop": {"policy.optimizer_class": th.optim.RMSprop},
    "entropy": {"ent_coef": 0.1},
    "discount": {"discount_gradient": True},
    "auto": {"critic_learning_rate": "auto"},
    "episodes": {"n_episodes": 4},
    "raw": {"normalize_advantage": False},
    "batch": {"normalize_advantage": "batch"},
    "hook": {"reward_hook": lambda episode: -episode.rewards},
    "stepwise": {"stepwise": True},
    "whole": {"reward_to_go": False},
    "natural": {"natural_gradient": True},
    "bootstrap": {"bootstrap_truncated": True},
    "constant": {"baseline": 1.0},
    "loo": {"baseline": "leave_one_out", "n_episodes": 4},
    "groups": {"baseline": "leave_one_out", "group_size": 2},
    "grpo": {"baseline": "leave_one_out", "group_size": 2, "normalize_advantage": "group"},
    "greedy": {"baseline": "greedy", "n_episodes": 4},
    "traces": {"actor_lambda": 0.5, "critic_lambda": 0.5},
    "n_step": {"n_steps": 3},
}
COMMON = "linear masks lstm custom box multi gsde envs normalizer rmsprop entropy"
OFFERED = {
    REINFORCE: f"{COMMON} discount episodes raw batch hook stepwise whole natural",
    BaselineREINFORCE: " ".join(name for name in OPTIONS if name not in ("traces", "n_step")),
    AllActionsPolicyGradient: "linear masks lstm custom envs normalizer rmsprop entropy discount auto episodes raw batch hook",
    ActorCritic: f"{COMMON} discount auto traces n_step".replace("lstm", ""),
    AverageRewardActorCritic: f"{COMMON} auto traces".replace("lstm", ""),
}
REFUSED = [
    {"linear", "gsde"},
    {"masks", "box"},
    {"masks", "gsde"},
    {"lstm", "gsde"},
    {"lstm", "stepwise"},
    {"natural", "stepwise"},
    {"whole", "bootstrap"},
    {"traces", "n_step"},
    *({critic, other} for critic in ("auto", "bootstrap") for other in ("constant", "loo", "groups", "grpo", "greedy")),
]


def build(algorithm, *names, **settings):
    settings |= {key: value for name in names for key, value in OPTIONS[name].items()}
    env, policy_kwargs = (
        {key.removeprefix(prefix): settings.pop(key) for key in list(settings) if key.startswith(prefix)}
        for prefix in ("env.", "policy.")
    )
    if "linear" not in names:
        policy_kwargs["net_arch"] = [4]
    masked = {"masks", "lstm"} & set(names) and env.get("action_space") is not TWO_FORCES
    env = wander(env_class=MaskedWander if masked else Wander, **env)
    return quick(algorithm, settings.pop("policy", "MlpPolicy"), env, policy_kwargs=policy_kwargs, **settings)


def pairs():
    for algorithm, offered in OFFERED.items():
        for first, second in combinations(offered.split(), 2):
            if all(OPTIONS[second].get(key, value) == value for key, value in OPTIONS[first].items()):
                yield pytest.param(algorithm, first, second, id=f"{algorithm.__name__}-{first}-{second}")


@pytest.mark.parametrize(("algorithm", "first", "second"), list(pairs()))
def test_a_pair_of_options(algorithm, first, second):
    if {first, second} in REFUSED:
        with pytest.raises(ValueError, match=r"Delete|Use "):
            build(algorithm, first, second)
        return
    model = build(algorithm, first, second)
    before = model.policy.action_net.weight.clone()
    for _ in range(3):
        model.learn(12, reset_num_timesteps=False)
    assert not th.equal(model.policy.action_net.weight, before) and np.isfinite(weights(model)).all()
    model.save(file := io.BytesIO())
    observations = model.env.reset()
    np.testing.assert_array_equal(*(m.predict(observations, deterministic=True)[0] for m in (model, algorithm.load(file))))


@pytest.mark.parametrize("kin", ["{}Policy", "Maskable{}Policy", "{}LstmPolicy"])
@pytest.mark.parametrize(("kind", "space"), [("Cnn", IMAGE), ("MultiInput", spaces.Dict(image=IMAGE, vector=VECTOR))])
def test_image_and_dict_policies_train_both_extractors(kin, kind, space):
    env = wander(2, observation_space=space, env_class=Wander if kin == "{}Policy" else MaskedWander)
    model = quick(BaselineREINFORCE, kin.format(kind), env)
    before = {name: weight.clone() for name, weight in model.policy.named_parameters()}
    model.learn(40)
    assert model.policy.pi_features_extractor is not model.policy.vf_features_extractor
    assert not [name for name, weight in model.policy.named_parameters() if th.equal(weight, before[name])]


@pytest.mark.parametrize("policy", ["CnnPolicy", "CnnLstmPolicy"])
def test_fitting_the_critic_never_moves_the_policy(policy):
    model = quick(BaselineREINFORCE, policy, wander(observation_space=IMAGE), learning_rate=0.0)
    before = {name: weight.clone() for name, weight in model.policy.named_parameters()}
    moved = {name for name, weight in model.learn(40).policy.named_parameters() if not th.equal(weight, before[name])}
    assert moved == {name for name in before if name.startswith("vf_") or "value_net" in name or "critic" in name}
