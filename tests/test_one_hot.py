"""Looking up wide one-hot inputs makes the updates that multiplying them out makes."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_reinforce import REINFORCE, ActorCritic, AllActionsPolicyGradient, BaselineREINFORCE
from sb3_reinforce.shortcuts import one_hot
from tests.helpers import MaskedWander, Wander, quick, wander, weights

STATES, PAIRS = spaces.Discrete(7), spaces.MultiDiscrete([3, 40])


class Anchored(BaselineREINFORCE):
    def policy_loss(self, data):
        return super().policy_loss(data) + self.policy.get_distribution(data.observations).entropy().sum()


@pytest.mark.parametrize("space", [STATES, PAIRS], ids=str)
@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (REINFORCE, "MlpPolicy", {}),
        (BaselineREINFORCE, "LinearPolicy", {}),
        (BaselineREINFORCE, "MaskableMlpPolicy", {}),
        (BaselineREINFORCE, "MlpPolicy", dict(natural_gradient=True, cg_max_steps=3, n_critic_epochs=1)),
        (BaselineREINFORCE, "MlpPolicy", dict(stepwise=True, critic_learning_rate="auto")),
        (Anchored, "MlpPolicy", dict(n_steps=16)),
        (AllActionsPolicyGradient, "MlpPolicy", {}),
        (ActorCritic, "MlpPolicy", dict(actor_lambda=0.5, critic_lambda=0.5)),
    ],
)
def test_learning_is_the_same_either_way(algorithm, policy, settings, space, monkeypatch):
    changes, tables = [], []
    for width in (1, 10**9):
        monkeypatch.setattr(one_hot, "MIN_WIDTH", width)
        env = wander(2, MaskedWander if "Maskable" in policy else Wander, observation_space=space)
        model = quick(algorithm, policy, env, **settings)
        changes.append(weights(model) - weights(model.learn(150 if algorithm is ActorCritic else 60)))
        tables.append([scale.spread for scale in model.running_statistics.inputs.values()])
        assert model._learner.looks_up_observations == (width == 1)
    np.testing.assert_allclose(*tables, atol=1e-9)
    np.testing.assert_allclose(*changes, atol=2e-3 * np.abs(changes[0]).max())


@pytest.mark.parametrize("state", [-1, 1000])
def test_a_state_outside_the_space_is_refused(state):
    model = quick(REINFORCE, env=wander(observation_space=spaces.Discrete(1000)))
    with pytest.raises(ValueError, match="outside the observation space"):
        model.predict(state)


def test_a_board_of_many_small_cells_is_multiplied_out():
    assert one_hot.is_worth_it(spaces.MultiDiscrete([200, 200])) and not one_hot.is_worth_it(spaces.MultiDiscrete([3] * 361))
