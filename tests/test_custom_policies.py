"""A policy's own methods define it, and the user's optimizer does what torch's does."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_reinforce import REINFORCE, ActorCritic, AverageRewardActorCritic, BaselineREINFORCE
from tests.helpers import (
    ALL,
    IMAGE,
    TWO_FORCES,
    Actions,
    MaskedWander,
    Tape,
    episodes_of,
    quick,
    randomise,
    textbook,
    wander,
    weights,
)

LEARNERS = [
    (REINFORCE, {}),
    (BaselineREINFORCE, {}),
    (BaselineREINFORCE, dict(natural_gradient=True)),
    (ActorCritic, dict(actor_lambda=0.5)),
    (AverageRewardActorCritic, {}),
]
learners = pytest.mark.parametrize(("algorithm", "settings"), LEARNERS)


class Squashed(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = SquashedDiagGaussianDistribution(2)
        super()._build(lr_schedule)
        self.action_net.bias.data.fill_(1.5)


@learners
@pytest.mark.parametrize("built_in", [True, False])
def test_a_squashed_distribution_is_squashed_in_predict_and_in_training(algorithm, settings, built_in):
    model = quick(algorithm, Squashed if built_in else "MlpPolicy", wander(action_space=TWO_FORCES), **settings)
    if not built_in:
        model.predict(np.zeros(3, np.float32))
        model.policy.action_dist = SquashedDiagGaussianDistribution(2)
        model.policy.action_net.bias.data.fill_(1.5)
    np.testing.assert_allclose(model.predict(np.zeros(3, np.float32), deterministic=True)[0], np.tanh(1.5), rtol=1e-6)
    model.learn(40, actions := Actions())
    assert np.abs(actions.taken).max() <= 1


@pytest.mark.parametrize("policy", ["MaskableMlpPolicy", "MlpLstmPolicy"])
def test_a_compiled_policy_keeps_its_masks_and_memory(policy):
    def trained(compiled):
        model = quick(BaselineREINFORCE, policy, wander(env_class=MaskedWander))  # the env refuses an illegal action
        if compiled:
            model.policy = th.compile(model.policy, backend="eager")
        model.learn(64)
        assert model.predict(np.zeros(3, np.float32), action_masks=[False, False, True])[0] == 2
        return weights(model)

    np.testing.assert_array_equal(trained(True), trained(False))


class TorchAdam(th.optim.Adam):
    """Not an exact stock type, so every step is torch's own."""


def step_of_ones_own(model):
    model.policy.optimizer.zero_grad()
    model.policy.action_net(th.ones(64)).square().sum().backward()
    model.policy.optimizer.step()


def step_everything(model):
    for optimizer in (model.policy.optimizer, model.critic_optimizer):
        for parameter in model.policy.parameters():
            parameter.grad = th.full_like(parameter, 0.01)
        optimizer.step()


def freeze_or_thaw(model):
    for network in (model.policy.mlp_extractor.policy_net, model.policy.mlp_extractor.value_net):
        network[2].requires_grad_(not network[2].weight.requires_grad)


def clear_state(model):
    model.policy.optimizer.state.clear()
    model.critic_optimizer.state.clear()


@pytest.mark.parametrize("meddle", [step_of_ones_own, step_everything, freeze_or_thaw, clear_state])
@pytest.mark.parametrize(
    ("algorithm", "settings"), [(BaselineREINFORCE, {}), (BaselineREINFORCE, dict(stepwise=True)), (ActorCritic, {})]
)
def test_adam_does_what_torchs_does_whatever_the_user_does_to_it(meddle, algorithm, settings):
    def outcome(optimizer_class):
        policy_kwargs = dict(optimizer_class=optimizer_class, optimizer_kwargs=dict(eps=1e-5))
        model = quick(algorithm, policy_kwargs=policy_kwargs, **settings)
        start = weights(model)
        model.learn(100, lambda *_: model.num_timesteps not in (30, 60) or meddle(model) is None)
        optimizers = model.policy.optimizer, model.critic_optimizer
        counts = [float(o.state.get(weight, {}).get("step", 0)) for o in optimizers for weight in model.policy.parameters()]
        return weights(model) - start, counts

    (ours, our_counts), (torchs, torchs_counts) = outcome(th.optim.Adam), outcome(TorchAdam)
    assert our_counts == torchs_counts
    assert np.linalg.norm(ours - torchs) < 1e-3 * np.linalg.norm(torchs)


class FixedSigma(ActorCriticPolicy):
    def _build(self, lr_schedule):
        super()._build(lr_schedule)
        del self.log_std
        self.register_buffer("log_std", th.full((2,), -1.0))
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1))


class OwnNetwork(BasePolicy):
    """All that A2C asks of a policy."""

    def __init__(self, observation_space, action_space, lr_schedule, use_sde=False, **kwargs):
        super().__init__(observation_space, action_space, **kwargs)
        self.actor, self.critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), nn.Linear(3, 1)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1))

    def pi(self, obs):
        return th.distributions.Independent(th.distributions.Normal(self.actor(obs), 0.5), 1)

    def forward(self, obs, deterministic=False):
        actions = self.pi(obs).mean if deterministic else self.pi(obs).sample()
        return actions, self.critic(obs), self.pi(obs).log_prob(actions)

    def evaluate_actions(self, obs, actions):
        return self.critic(obs), self.pi(obs).log_prob(actions), None

    def predict_values(self, obs):
        return self.critic(obs)

    def _predict(self, observation, deterministic=False):
        return self(observation, deterministic)[0]


class OneExtractor(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        latent_pi, latent_vf = self.mlp_extractor(self.extract_features(obs))
        distribution = self._get_action_dist_from_latent(latent_pi)
        actions = distribution.get_actions(deterministic)
        return actions, self.value_net(latent_vf), distribution.log_prob(actions)


@learners
@pytest.mark.parametrize("policy", [FixedSigma, OwnNetwork, OneExtractor])
def test_a_policy_that_a2c_trains_is_trained_saved_and_loaded(algorithm, settings, policy, tmp_path):
    model = quick(algorithm, policy, wander(action_space=TWO_FORCES), **settings).learn(20)
    observation = np.ones(3, np.float32)
    before = model.predict(observation, deterministic=True)[0]
    model.learn(40).save(tmp_path / "model")
    after = algorithm.load(tmp_path / "model").predict(observation, deterministic=True)[0]
    assert not np.array_equal(before, after)
    np.testing.assert_array_equal(after, model.policy.predict(observation, deterministic=True)[0])


def test_a_policy_of_ones_own_gets_the_books_update():
    model, tape = textbook(REINFORCE, OwnNetwork, wander(action_space=TWO_FORCES), 0.1, gamma=1.0), Tape()
    policy = deepcopy(model.policy)
    model.learn(1, tape)
    (episode,) = episodes_of(tape.rollouts[0], 0)
    for t, step in enumerate(episode):
        log_prob = policy.pi(th.tensor(step.observation)).log_prob(th.tensor(step.action))
        (sum(later.reward for later in episode[t:]) * log_prob).backward()
    for moved, start in zip(model.policy.actor.parameters(), policy.actor.parameters(), strict=True):
        th.testing.assert_close(moved, start + 0.1 * start.grad)


class OwnLstmMethods(RecurrentActorCriticPolicy):
    """Sees its observations negated, in every method that RecurrentPPO trains by."""

    def forward(self, obs, *args, **kwargs):
        return super().forward(-obs, *args, **kwargs)

    def evaluate_actions(self, obs, *args):
        return super().evaluate_actions(-obs, *args)


def test_an_lstm_policys_own_methods_give_the_gradient():
    model = textbook(REINFORCE, OwnLstmMethods, wander(2), 0.1, dict(lstm_hidden_size=4), gamma=1.0, n_episodes=3)
    randomise(model.policy, 0.3)
    policy, tape = deepcopy(model.policy), Tape()
    model.learn(1, tape)
    for episode in (episode for env in range(2) for episode in episodes_of(tape.rollouts[0], env)[:3]):
        memory = (th.zeros(policy.lstm_hidden_state_shape),) * 2
        for t, step in enumerate(episode):
            distribution, memory = policy.get_distribution(-th.tensor(step.observation[None]), memory, th.zeros(1))
            term = sum(later.reward for later in episode[t:]) * distribution.log_prob(th.tensor([step.action])).sum()
            term.backward(retain_graph=True)
    start = policy.lstm_actor.weight_hh_l0
    th.testing.assert_close(model.policy.lstm_actor.weight_hh_l0, start + 0.1 * start.grad / 6)
    with pytest.raises(ValueError, match="get_distribution"):
        quick(REINFORCE, OwnLstmMethods, wander(env_class=MaskedWander)).learn(1)


@pytest.mark.parametrize("algorithm", ALL)
def test_an_optimizer_that_refuses_a_rate_of_zero(algorithm):
    class Picky(th.optim.Adam):
        def __init__(self, parameters, lr):
            assert lr > 0
            super().__init__(parameters, lr)

    model = quick(algorithm, policy_kwargs=dict(optimizer_class=Picky)).learn(20)
    assert not np.array_equal(weights(model), weights(model.learn(20)))


def test_a_convolutional_extractor_is_not_taken_for_a_linear_policy():
    class Convolution(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 4 * 8 * 8)
            self.layers = nn.Sequential(nn.Conv2d(1, 4, 8, 4), nn.ReLU(), nn.Flatten())

        def forward(self, observations):
            return self.layers(observations)

    policy_kwargs = dict(features_extractor_class=Convolution, net_arch=[])
    narrow = quick(REINFORCE).learning_rate
    model = quick(REINFORCE, "CnnPolicy", wander(observation_space=IMAGE), policy_kwargs=policy_kwargs)
    assert model.learning_rate == narrow * 64 / 256


def test_a_trained_policy_can_be_deep_copied():
    for algorithm, settings in LEARNERS:
        model = quick(algorithm, Squashed, wander(action_space=TWO_FORCES), **settings).learn(20)
        np.testing.assert_array_equal(deepcopy(model.policy).parameters_to_vector(), weights(model))
