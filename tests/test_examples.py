"""What the examples claim about their envs, their opponents and their exports."""

from functools import cache

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_checker import check_env

from examples import inventory, self_play
from sb3_reinforce import BaselineREINFORCE


@pytest.mark.filterwarnings("ignore:We recommend")
def test_the_inventory_passes_sb3s_env_checker():
    check_env(inventory.Inventory())


@pytest.mark.parametrize("space", [spaces.Box(0, 200, (3,)), spaces.Box(0, 200, (3,), np.int64), spaces.Discrete(3)], ids=str)
def test_the_export_clips_and_rounds_as_predict_does(space, tmp_path):
    env = inventory.Inventory()
    env.action_space = space
    model = BaselineREINFORCE("MlpPolicy", env, seed=0, device="cpu")
    th.nn.init.normal_(model.policy.action_net.weight, std=50)
    observations = np.random.default_rng(0).normal(size=(1000, 13)).astype(np.float32)
    if isinstance(space, spaces.Box):
        actions, _ = model.predict(observations, deterministic=True)
        assert actions.min() == 0 and actions.max() == 200 and len(np.unique(actions)) > 100
    inventory.export(model, tmp_path / "policy.onnx")
    inventory.check_export(model, tmp_path / "policy.onnx", observations)

    th.nn.init.normal_(model.policy.action_net.weight, std=50)
    with pytest.raises(AssertionError):
        inventory.check_export(model, tmp_path / "policy.onnx", observations)


class LowestCell:
    """Takes the first free cell, and remembers what it was shown."""

    def predict(self, observation, action_masks, deterministic=False):
        self.seen = observation
        return action_masks.argmax(), None


@cache
def chance_of_losing(own, other, our_turn):
    """For ``LowestCell`` against a random player, over the whole game tree."""
    lines = [{3 * i + j for j in range(3)} for i in range(3)] + [{i, i + 3, i + 6} for i in range(3)] + [{0, 4, 8}, {2, 4, 6}]
    free = sorted(set(range(9)) - own - other)
    if any(line <= other for line in lines):
        return 1
    if any(line <= own for line in lines) or not free:
        return 0
    if our_turn:
        return chance_of_losing(own | {free[0]}, other, False)
    return np.mean([chance_of_losing(own, other | {cell}, True) for cell in free])


@pytest.mark.parametrize("learner_starts", [True, False])
def test_losses_against_the_random_player_follow_the_game_tree(learner_starts):
    _, losses = self_play.against_random(LowestCell(), learner_starts, 2000)
    assert losses == pytest.approx(chance_of_losing(frozenset(), frozenset(), learner_starts), abs=0.035)  # 3 standard errors


def test_the_opponent_sees_the_board_from_its_own_side(monkeypatch):
    monkeypatch.setattr(self_play, "RANDOM_MOVES", 0)
    env = self_play.TicTacToe(LowestCell(), learner_starts=True)
    env.reset()
    assert [env.step(cell)[1:3] for cell in (8, 7, 5)] == [(0, False), (0, False), (-1, True)]
    assert list(np.flatnonzero(env.opponent.seen)) == [0, 1, 9 + 5, 9 + 7, 9 + 8]


@pytest.mark.filterwarnings("ignore:This run makes too few updates")
def test_the_opponent_is_an_earlier_copy_of_the_learner(monkeypatch):
    monkeypatch.setattr(self_play, "BATCHES_PER_COPY", 2)
    # A batch has at least 1,024 steps, so these runs make 2 and 4 updates.
    earlier, later = self_play.train(2000, seed=0), self_play.train(4000, seed=0)
    opponent = later.get_env().get_attr("opponent")[0]
    assert th.equal(opponent.policy.action_net.weight, earlier.policy.action_net.weight)
    assert not th.equal(opponent.policy.action_net.weight, later.policy.action_net.weight)
