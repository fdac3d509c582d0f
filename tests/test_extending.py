"""What a subclass overrides takes effect, and what surrounds the update stays."""

import inspect
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

import sb3_reinforce
from sb3_reinforce import REINFORCE, Baseline, BaselineREINFORCE, ObservationNormalizer
from tests.helpers import ALL, THREE_CHOICES, quick, randomise, textbook, wander, weights, whole_state

STEPS = ["compute_returns", "compute_advantages", "update_policy", "update_baseline"]


class TowardsFirst(REINFORCE):
    def policy_loss(self, data):
        log_probs = self.policy.get_distribution(data.observations).distribution.logits
        return super().policy_loss(data) - 0.5 * log_probs[:, 0].sum()


@pytest.mark.parametrize("stepwise", [False, True])
def test_an_extra_loss_term_is_summed_over_the_rows_and_divided_by_the_constant(stepwise, monkeypatch):
    monkeypatch.setattr("sb3_reinforce.estimators.batch.MAX_CHUNK_ROWS", 3)
    settings = dict(
        n_episodes=4,
        stepwise=stepwise,
        reward_hook=lambda episode: 0 * episode.rewards,
        policy_kwargs=dict(optimizer_class=th.optim.SGD),
    )
    model = TowardsFirst("LinearPolicy", wander(), 1e-4, max_grad_norm=None, normalize_advantage=False, seed=0, **settings)
    observations = model.learn(1).rollout_buffer.observations
    expected = 1e-4 * 0.5 * np.outer(np.eye(3)[0] - 1 / 3, observations.sum(axis=0)) / 4
    np.testing.assert_allclose(model.policy.action_net.weight.detach(), expected, rtol=2e-3)


def test_the_natural_step_and_estimate_gradient_differentiate_the_loss():
    model = quick(TowardsFirst, n_steps=64, natural_gradient=True, reward_hook=lambda episode: 0 * episode.rewards)
    assert model.estimate_gradient()["action_net.bias"].argmax() == 0
    model.learn(300)
    assert model.policy.get_distribution(th.zeros(1, 3)).distribution.probs[0, 0] > 0.5


def test_a_loss_term_on_other_weights_trains_them():
    class Auxiliary(REINFORCE):
        def policy_loss(self, data):
            return super().policy_loss(data) + self.policy.predict_values(data.observations).sum()

    settings = dict(n_episodes=2, max_grad_norm=None, policy_kwargs=dict(optimizer_class=th.optim.SGD))
    model = quick(Auxiliary, learning_rate=0.1, **settings).learn(1)
    assert model.policy.value_net.bias.item() == pytest.approx(-0.1 * model.num_timesteps / 2)


def test_a_loss_that_is_not_summed_is_named():
    class PerRow(REINFORCE):
        def policy_loss(self, data):
            return -self.log_prob_and_entropy(data)[0]

    with pytest.raises(ValueError, match=r"Add \.sum\(\)"):
        quick(PerRow).learn(1)


@pytest.mark.parametrize("name", STEPS[:2])
def test_a_step_may_give_a_tensor_and_a_wrong_shape_is_named(name):
    def learn(change):
        step = {name: lambda self, batch: change(getattr(BaselineREINFORCE, name)(self, batch))}
        return weights(quick(type("Own", (BaselineREINFORCE,), step), n_steps=16).learn(1))

    np.testing.assert_array_equal(learn(th.tensor), learn(np.array))
    for change in (lambda values: values[:, None], lambda values: values[1:], lambda values: None):
        with pytest.raises(ValueError, match=f"{name} must give"):
            learn(change)


def test_train_and_estimate_gradient_take_the_same_steps():
    def noted(name):
        return lambda self, batch: calls.append(name) or getattr(BaselineREINFORCE, name)(self, batch)

    calls, model = [], quick(type("Noting", (BaselineREINFORCE,), {name: noted(name) for name in STEPS}))
    model.learn(1)
    assert calls == STEPS
    model.estimate_gradient(fit_baseline=True)
    assert calls[4:] == [name for name in STEPS if name != "update_policy"]


@pytest.mark.parametrize("name", [*STEPS, "train"])
def test_statistics_and_rollback_survive_an_override(name):
    def own_train(self):
        batch = self.rollout_buffer.get()
        self.policy.optimizer.zero_grad()
        self.policy.evaluate_actions(th.tensor(batch.observations), th.tensor(batch.actions))[1].sum().backward()
        self.policy.optimizer.step()

    def override(self, *args):
        result = (own_train if name == "train" else getattr(BaselineREINFORCE, name))(self, *args)
        if failing:
            raise KeyboardInterrupt
        return result

    failing, algorithm = False, type("Own", (BaselineREINFORCE,), {name: override})
    model = quick(algorithm, n_steps=16, policy_kwargs=dict(features_extractor_class=ObservationNormalizer)).learn(40)
    assert model.policy.pi_features_extractor.count == model.num_timesteps
    failing, before = True, whole_state(model)
    with pytest.raises(KeyboardInterrupt):
        model.learn(40)
    np.testing.assert_equal(whole_state(model), before)


@pytest.mark.parametrize("stepwise", [False, True])
def test_computing_returns_and_advantages_trains_nothing(stepwise):
    model = quick(BaselineREINFORCE, stepwise=stepwise, critic_learning_rate="auto").learn(40)
    batch, before = model.rollout_buffer.get(), whole_state(model)
    batch.returns = model.compute_returns(batch)
    np.testing.assert_array_equal(model.compute_advantages(batch), model.compute_advantages(batch))
    np.testing.assert_equal(whole_state(model), before)


def test_a_users_baseline_can_bootstrap_see_greedy_episodes_and_refuse():
    class Optimist(Baseline):
        needs_greedy_episodes = True

        def predict(self, batch):
            return batch.per_step(batch.greedy.returns[batch.greedy.first_steps])

        def tail_values(self, batch):
            return np.array([100.0 * (episode in batch.final_observations) for episode in range(len(batch.groups))])

        def check(self, model):
            if model.gamma == 1:
                raise ValueError("Optimist needs gamma < 1.")

    model = textbook(BaselineREINFORCE, "LinearPolicy", wander(end_chance=0), 0.1, baseline=Optimist(), gamma=0.5)
    batch = model.learn(1).rollout_buffer.get()
    assert batch.returns[-1] == batch.rewards[-1] + 50
    np.testing.assert_allclose(batch.values, 0.5 ** np.arange(6) @ [*batch.greedy.rewards, 100])
    with pytest.raises(ValueError, match="Optimist needs"):
        BaselineREINFORCE("LinearPolicy", wander(), baseline=Optimist(), gamma=1.0)


def test_a_users_baseline_that_compares_episodes_gets_a_fixed_count():
    class Peers(Baseline):
        compares_episodes = True

        def predict(self, batch):
            return np.zeros(len(batch))

    assert len(BaselineREINFORCE("LinearPolicy", wander(2), baseline=Peers()).learn(1).rollout_buffer.get().groups) == 8
    with pytest.raises(ValueError, match="fixed episode count"):
        BaselineREINFORCE("LinearPolicy", wander(), baseline=Peers(), n_steps=8)


def test_repeated_policy_updates_see_the_same_advantages():
    class Twice(REINFORCE):
        def update_policy(self, batch):
            super().update_policy(batch)
            super().update_policy(batch)

        def policy_loss(self, data):
            seen.append(data.advantages)
            return super().policy_loss(data)

    seen = []
    model = quick(Twice, n_steps=16, env=wander(action_space=THREE_CHOICES))
    randomise(model.policy, 0.1)
    start = deepcopy(model)
    assert not np.array_equal(weights(model.learn(40)), weights(start))
    th.testing.assert_close(seen[::2], seen[1::2], rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ALL)
def test_a_constructor_shows_explains_and_keeps_every_argument(algorithm):
    parameters = inspect.signature(algorithm).parameters
    names = [name for name in parameters if name not in ("unknown", "_init_setup_model")]
    assert {"seed", "device", "ent_coef", "policy_kwargs", "max_grad_norm"} <= set(names)
    assert [name for name in names if f":param {name}: " not in algorithm.__doc__] == []
    model = algorithm("LinearPolicy", wander())
    defaults = {name: parameters[name].default for name in names[2:] if parameters[name].default not in (None, "auto")}
    assert {name: getattr(model, name, None) for name in defaults} == defaults | {"stats_window_size": None}


@pytest.mark.parametrize("name", [name for name in sb3_reinforce.__all__ if name != "envs"])
def test_the_source_of_every_public_class_can_be_read(name):
    assert f"class {name}" in inspect.getsource(getattr(sb3_reinforce, name))


def test_a_loss_may_view_its_images_as_rows():
    class Viewing(REINFORCE):
        def policy_loss(self, data):
            self.width = data.observations.view(len(data.actions), -1).shape[1]
            return super().policy_loss(data)

    env = wander(observation_space=spaces.Box(0, 255, (3, 36, 36), np.uint8))
    assert Viewing("CnnPolicy", env, n_steps=8).learn(1).width == 3 * 36 * 36
