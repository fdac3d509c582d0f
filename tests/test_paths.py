"""The NumPy path, the torch path and the policy's own methods compute the same things."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.shortcuts import stock
from tests.helpers import (
    ALL,
    IMAGE,
    THREE_CHOICES,
    TWO_FORCES,
    VECTOR,
    Actions,
    MaskedWander,
    SubclassedPolicy,
    quick,
    randomise,
    wander,
    weights,
)

ACTION_SPACES = [THREE_CHOICES, TWO_FORCES, spaces.Box(-1, 1, (2, 2)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]
MIXED = spaces.Dict(position=VECTOR, mode=spaces.Discrete(3), switches=spaces.MultiBinary(2))
OBSERVATION_SPACES = [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2, 2), np.float64), IMAGE, MIXED]
NORMALIZED = dict(features_extractor_class=ObservationNormalizer)
CASES = [
    *[("MlpPolicy", VECTOR, space, {}) for space in ACTION_SPACES],
    *[("MultiInputPolicy" if space is MIXED else "MlpPolicy", space, THREE_CHOICES, {}) for space in OBSERVATION_SPACES],
    *[("LinearPolicy", VECTOR, space, {}) for space in ACTION_SPACES],
    ("MlpPolicy", VECTOR, TWO_FORCES, dict(activation_fn=th.nn.ReLU, net_arch=[8], **NORMALIZED)),
    ("MultiInputPolicy", MIXED, THREE_CHOICES, NORMALIZED),
    ("StateDependentStdPolicy", VECTOR, TWO_FORCES, dict(log_std_init=-0.5)),
    ("LinearPolicy", MIXED, THREE_CHOICES, dict(min_action_prob=0.3)),
    ("LinearPolicy", spaces.Discrete(4), TWO_FORCES, dict(state_features=lambda s: [1, s / 4], log_std_init=-1.0)),
    ("LinearPolicy", VECTOR, THREE_CHOICES, dict(action_features=lambda s, a: [s[a], a == 1])),
    ("LinearPolicy", VECTOR, THREE_CHOICES, dict(action_features=lambda s, a: [s[a]], **NORMALIZED)),
    ("MaskableMlpPolicy", VECTOR, THREE_CHOICES, {}),
    ("MaskableMlpPolicy", VECTOR, spaces.MultiBinary(2), {}),
]
cases = pytest.mark.parametrize(("policy", "observation_space", "action_space", "policy_kwargs"), CASES)


def is_fast(model):
    return stock.numpy_actor(stock.methods_of(model.policy)) is not None


def build(algorithm, policy, observation_space, action_space, policy_kwargs, **kwargs):
    kind = dict(env_class=MaskedWander) if "Maskable" in policy else {}
    env = wander(2, observation_space=observation_space, action_space=action_space, **kind)
    return quick(algorithm, policy, env, policy_kwargs=policy_kwargs, **kwargs)


@cases
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(BaselineREINFORCE, dict(ent_coef=0.1)), (ActorCritic, dict(actor_lambda=0.5, critic_lambda=0.5, ent_coef=0.1))],
)
def test_fast_and_torch_paths_pick_the_same_actions(
    policy, observation_space, action_space, policy_kwargs, algorithm, settings
):
    outcomes = []
    for fast in (True, False):
        model, actions = build(algorithm, policy, observation_space, action_space, policy_kwargs, **settings), Actions()
        if not fast:
            model.policy.action_net.register_forward_hook(lambda *_: None)
        assert is_fast(model) == fast
        start = weights(model)
        outcomes.append((weights(model.learn(80, actions)) - start, actions.taken))
    (fast_change, fast_actions), (torch_change, torch_actions) = outcomes
    np.testing.assert_allclose(fast_actions, torch_actions, atol=1e-3)
    assert np.linalg.norm(fast_change - torch_change) < 0.01 * np.linalg.norm(torch_change)


@cases
def test_the_loss_and_its_gradient_are_those_of_evaluate_actions(policy, observation_space, action_space, policy_kwargs):
    model = build(REINFORCE, policy, observation_space, action_space, policy_kwargs).learn(1)
    randomise(model.policy)
    methods = stock.methods_of(model.policy)
    data = methods.to_torch(model.rollout_buffer.get().steps(slice(None)))
    masks = {} if data.action_masks is None else dict(action_masks=data.action_masks)
    defined = model.policy.evaluate_actions(data.observations, data.actions, **masks)[1:]
    for ours, theirs in zip(methods.log_prob_and_entropy(data), defined, strict=True):
        th.testing.assert_close(ours, theirs)
        settings = dict(inputs=list(model.policy.parameters()), retain_graph=True, materialize_grads=True)
        th.testing.assert_close(*(th.autograd.grad(one.sum(), **settings) for one in (ours, theirs)), atol=1e-4, rtol=1e-4)


@cases
def test_predict_is_the_policys_predict(policy, observation_space, action_space, policy_kwargs):
    model = build(REINFORCE, policy, observation_space, action_space, policy_kwargs).learn(40)
    randomise(model.policy, 0.2)
    for observation in (model.env.reset(), *(observation_space.sample() for _ in range(5))):
        ours, theirs = model.predict(observation, deterministic=True), model.policy.predict(observation, deterministic=True)
        assert (type(ours[0]), ours[0].shape, ours[0].dtype, ours[1]) == (np.ndarray, theirs[0].shape, theirs[0].dtype, None)
        np.testing.assert_allclose(ours[0], theirs[0], atol=1e-5)


def test_stochastic_predict_follows_the_policy_and_torchs_seed():
    model, observations = quick(REINFORCE), np.ones((20_000, 3), np.float32)
    randomise(model.policy, 0.15)
    th.manual_seed(3)
    actions, _ = model.predict(observations)
    expected = model.policy.get_distribution(th.ones(1, 3)).distribution.probs[0].detach()
    np.testing.assert_allclose(np.bincount(actions) / len(actions), expected, atol=0.015)
    th.manual_seed(3)
    np.testing.assert_array_equal(model.predict(observations)[0], actions)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.load_from_vector(-policy.parameters_to_vector()),
        lambda policy: setattr(policy, "action_net", th.nn.Linear(64, 2)),
        lambda policy: policy.action_net.register_forward_hook(lambda _, inputs, output: output + 0.5),
        lambda policy: policy.mlp_extractor.policy_net.append(th.nn.Sigmoid()),
    ],
)
def test_predict_notices_a_changed_policy(change):
    model, observation = quick(REINFORCE, env=wander(action_space=TWO_FORCES)).learn(20), np.ones(3, np.float32)
    before = model.predict(observation, deterministic=True)[0]
    change(model.policy)
    after = model.predict(observation, deterministic=True)[0]
    assert not np.allclose(before, after)
    np.testing.assert_allclose(after, model.policy.predict(observation, deterministic=True)[0], atol=1e-6)


def test_only_exact_stock_types_take_the_fast_path():
    class Doubled(FlattenExtractor):
        def forward(self, observations):
            return 2 * observations

    class Steeper(th.nn.Tanh):
        def forward(self, x):
            return super().forward(2 * x)

    assert is_fast(quick(REINFORCE))
    assert not is_fast(quick(REINFORCE, SubclassedPolicy))
    assert not is_fast(quick(REINFORCE, policy_kwargs=dict(features_extractor_class=Doubled)))
    assert not is_fast(quick(REINFORCE, policy_kwargs=dict(activation_fn=Steeper)))


def test_an_overridden_forward_chooses_the_actions():
    class AlwaysLast(SubclassedPolicy):
        def forward(self, obs, deterministic=False):
            actions, values, log_probs = super().forward(obs, deterministic)
            return th.full_like(actions, 2), values, log_probs

    actions = Actions()
    quick(REINFORCE, AlwaysLast).learn(40, actions)
    assert np.all(np.array(actions.taken) == 2)


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("policy", ["MlpPolicy", SubclassedPolicy])
def test_one_seed_gives_one_result(algorithm, policy):
    first, again, other = (weights(quick(algorithm, policy, wander(2), seed=seed).learn(60)) for seed in (5, 5, 6))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_a_global_seed_serves_when_the_model_has_none():
    def run():
        th.manual_seed(0)
        np.random.seed(0)
        return weights(REINFORCE("MlpPolicy", make_vec_env("CartPole-v1", seed=0)).learn(600))

    np.testing.assert_array_equal(run(), run())


def test_a_deep_copy_learns_apart_from_its_original():
    model = quick(BaselineREINFORCE).learn(40)
    before, copy = weights(model), deepcopy(model)
    copy.learn(40, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), before)
    np.testing.assert_array_equal(weights(model.learn(40, reset_num_timesteps=False)), weights(copy))


def test_frozen_weights_stay_frozen():
    model = quick(BaselineREINFORCE).learn(20)
    first, last = model.policy.mlp_extractor.policy_net[0], model.policy.action_net
    before = first.weight.clone(), last.weight.clone()
    model.learn(40, lambda *_: first.requires_grad_(False) is first)
    assert th.equal(first.weight, before[0]) and not th.equal(last.weight, before[1])


def test_auto_keeps_small_stock_networks_off_an_accelerator(monkeypatch):
    def device_of(policy, device="auto", **env):
        return quick(REINFORCE, policy, wander(**env), device=device).policy.device.type

    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda _: th.device("meta"))
    assert device_of("MlpPolicy") == "cpu"
    assert device_of("MlpPolicy", "meta") == device_of("CnnPolicy", observation_space=IMAGE) == "meta"


def test_off_the_cpu_a_normalizer_takes_no_numpy_shortcut():
    methods = stock.methods_of(quick(REINFORCE, policy_kwargs=NORMALIZED).policy.to("meta"))
    assert stock.numpy_actor(methods) is stock.numpy_critic(methods) is None


@pytest.mark.parametrize("state", [-1, 3])
def test_a_state_outside_the_space_never_reaches_another_device(state):
    model = quick(REINFORCE, env=wander(observation_space=spaces.Discrete(3)))
    model.policy.to("meta")
    with pytest.raises(ValueError, match="outside the observation space"):
        model.predict(state)


def test_online_learning_follows_weights_that_a_callback_replaces_or_freezes():
    def meddle(*_):
        if model.num_timesteps == 10:
            model.policy.load_from_vector(weights(model))
            seen.append(weights(model))
        if model.num_timesteps == 22:
            seen.append(weights(model))
            model.policy.mlp_extractor.requires_grad_(False)
        return True

    model, seen = quick(ActorCritic, actor_lambda=0.8, critic_lambda=0.8).learn(20), []
    model.learn(40, meddle)
    assert not np.array_equal(*seen)
    assert (weights(model) != seen[1]).sum() == 4 * 65  # the two last layers


def test_a_logit_of_minus_infinity_has_no_entropy():
    model = quick(REINFORCE, ent_coef=0.1)
    model.policy.action_net.register_forward_hook(lambda *seen: 0 * seen[2] + th.tensor([0, 0, -th.inf]))
    assert model.learn(1).logger.name_to_value["train/entropy_loss"] == pytest.approx(-np.log(2))
