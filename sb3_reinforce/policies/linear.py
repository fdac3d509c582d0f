"""The linear policies of Sutton and Barto's sections 13.1 and 13.7."""

from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.distributions import DiagGaussianDistribution, Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_reinforce.policies.features import UserFeatures, extract
from sb3_reinforce.policies.state_dependent_std import gaussian_from


def lift_to_floor(probabilities: np.ndarray, floor: float) -> np.ndarray:
    """Raise smaller probabilities to ``floor``, taking the mass proportionally from the rest of each row."""
    floor = probabilities.dtype.type(floor)
    if probabilities.shape[1] == 2:
        return np.minimum(np.maximum(probabilities, floor), 1 - floor)
    # Paying for one action can push another under the floor, but never the likeliest.
    for _ in range(probabilities.shape[1] - 1):
        if not np.count_nonzero(probabilities < floor):
            break
        spare = probabilities * (probabilities > floor)
        lifted = (spare == 0) * floor
        probabilities = lifted + spare * (1 - lifted.sum(1, keepdims=True)) / spare.sum(1, keepdims=True)
    return probabilities


class LinearPolicy(ActorCriticPolicy):
    """Soft-max over linear preferences for ``Discrete`` actions, and a normal with linear mean and log sigma for ``Box``.

    The weights theta are ``action_net.weight``; the linear critic's are ``value_net.weight``. Neither has a bias
    term, and both start at zero. ``MultiDiscrete`` and ``MultiBinary`` actions get one soft-max or logistic each.

    :param state_features: ``x(s)``: maps one observation to a vector. By default the flattened observation, one-hot
        if it is discrete.
    :param action_features: ``x(s, a)``, for ``Discrete`` actions. By default ``x(s)`` in action a's block.
    :param initial_weights: Shape (actions, features); with ``action_features``, (features,). For ``Box`` actions these
        are the mean's weights, and twice as many rows also set log sigma's.
    :param min_action_prob: A floor under every ``Discrete`` action's probability, in sampling and in grad ln pi.
    :param log_std_init: A constant added to log sigma.
    :param kwargs: The arguments of SB3's ``ActorCriticPolicy``, such as ``optimizer_class``.
    """

    action_net: nn.Linear

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        state_features: Callable[[Any], ArrayLike] | None = None,
        action_features: Callable[[Any, int], ArrayLike] | None = None,
        initial_weights: ArrayLike | None = None,
        min_action_prob: float = 0.0,
        log_std_init: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if neural := [name for name in ("net_arch", "activation_fn", "ortho_init", "use_sde") if kwargs.get(name)]:
            raise ValueError(f"LinearPolicy has no use for {', '.join(neural)}. Delete it, or use 'MlpPolicy'.")
        if (min_action_prob or action_features) and not isinstance(action_space, spaces.Discrete):
            raise ValueError(f"min_action_prob and action_features need Discrete actions, not {action_space}. Delete them.")
        if isinstance(action_space, spaces.Discrete) and not 0 <= min_action_prob < 1 / action_space.n:
            raise ValueError(f"min_action_prob must be at least 0 and below 1/{action_space.n}, not {min_action_prob!r}.")
        if state_features and "features_extractor_class" in kwargs:
            raise ValueError("state_features and features_extractor_class both define x(s). Delete one.")
        self.state_features = state_features
        self.action_features = action_features
        self.initial_weights = initial_weights
        self.min_action_prob = min_action_prob
        if state_features:
            kwargs.update(features_extractor_class=UserFeatures, features_extractor_kwargs={"function": state_features})
        flat = CombinedExtractor if isinstance(observation_space, spaces.Dict) else FlattenExtractor
        kwargs = {"features_extractor_class": flat, "share_features_extractor": False, **kwargs}
        kwargs.update(net_arch=[], ortho_init=False, log_std_init=log_std_init)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    @override
    def _build(self, lr_schedule: Schedule) -> None:
        self._build_mlp_extractor()
        space = self.action_space
        if isinstance(space, spaces.Discrete) and self.action_features:
            self.share_features_extractor = False
            self.pi_features_extractor = UserFeatures(self.observation_space, self.action_features, int(space.n))
            self.features_extractor = self.pi_features_extractor
            outputs = 1
        else:
            outputs = 2 * get_action_dim(space) if isinstance(space, spaces.Box) else spaces.flatdim(space)
        self.action_net = nn.Linear(self.pi_features_extractor.features_dim, outputs, bias=False)
        self.value_net = nn.Linear(self.features_dim, 1, bias=False)
        nn.init.zeros_(self.action_net.weight)
        nn.init.zeros_(self.value_net.weight)
        if self.initial_weights is not None:
            self._set_weights(np.array(self.initial_weights, dtype=np.float32, ndmin=2))
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _set_weights(self, weights: np.ndarray) -> None:
        theta = self.action_net.weight.data
        shapes = [tuple(theta.shape)]
        if isinstance(self.action_space, spaces.Box):
            shapes.insert(0, (len(theta) // 2, theta.shape[1]))
        if weights.shape not in shapes or not np.isfinite(weights).all():
            raise ValueError(
                f"initial_weights must be finite and of shape {' or '.join(map(str, shapes))}, (actions, features). "
                f"These have shape {weights.shape}."
            )
        theta[: len(weights)] = th.from_numpy(weights)

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        data = super()._get_constructor_parameters()
        fixed = {"net_arch", "activation_fn", "ortho_init"}
        if self.state_features:
            fixed |= {"features_extractor_class", "features_extractor_kwargs"}
        own = ("state_features", "action_features", "min_action_prob", "share_features_extractor")
        return {key: value for key, value in data.items() if key not in fixed} | {key: getattr(self, key) for key in own}

    @override
    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        features = extract(self, self.pi_features_extractor, obs)
        return features if self.share_features_extractor else (features, extract(self, self.vf_features_extractor, obs))

    @override
    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        return self._get_action_dist_from_latent(extract(self, self.pi_features_extractor, obs))

    @override
    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        return self.value_net(extract(self, self.vf_features_extractor, obs))

    @override
    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        output = self.action_net(latent_pi)
        if isinstance(self.action_dist, DiagGaussianDistribution):
            return gaussian_from(self.action_dist, output, self.log_std_init)
        output = output.reshape(-1, spaces.flatdim(self.action_space))
        if self.min_action_prob:
            # The values are floored and the gradient passes straight through, so grad ln pi is x(s, a) - E[x(s, .)].
            floored = np.log(lift_to_floor(output.detach().softmax(1).cpu().numpy(), self.min_action_prob))
            output = th.as_tensor(floored, device=output.device) + (output - output.detach())
        return self.action_dist.proba_distribution(output)
