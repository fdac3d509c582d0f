"""Learning does not depend on the env's units, and a statistic never changes the policy."""

import io
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks.tasks import Dial, Market, Rescaled, Spot, Thermostat
from examples import inventory
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.algorithms.scaling import fingerprints
from sb3_reinforce.estimators.scales import InputMoments
from sb3_reinforce.estimators.units import Units
from tests.helpers import ALL, IMAGE, ONLINE, TWO_FORCES, VECTOR, SubclassedPolicy, Wander, quick, randomise, wander, weights

SHIFT, SCALE = np.array([3000, -0.5, 0]), np.array([50, 1e-3, 1e4])
seeds = st.integers(0, 2**31)


def outputs(model, observations):
    """Log-probabilities of action 1, or of a Box's 0, and values."""
    with th.no_grad():
        tensor = model.policy.obs_to_tensor(observations)[0]
        discrete = isinstance(model.action_space, spaces.Discrete)
        actions = th.ones(len(observations)) if discrete else th.zeros(len(observations), 2)
        return model.policy.evaluate_actions(tensor, actions)[1].numpy(), model.policy.predict_values(tensor).numpy()


@given(seeds)
def test_a_step_is_that_of_a_layer_on_standardised_inputs(seed):
    rng = np.random.default_rng(seed)
    centre, gain, unit, slope = rng.normal(size=3), rng.uniform(0.1, 9, 3), rng.uniform(0.1, 9, 2), rng.normal(size=2)
    layer, x = th.nn.Linear(3, 2), rng.normal(size=3)
    factors = {layer.weight: np.outer(unit, gain), layer.bias: unit}
    units = Units(list(layer.parameters()), factors, [(layer.weight, layer.bias, centre)])
    standardised = (x - centre) * gain  # the layer is unit * (W' standardised + b')
    gradient = units.standardise_gradient(np.concatenate([np.outer(slope, x).ravel(), slope], dtype=np.float32))
    np.testing.assert_allclose(gradient, [*np.outer(slope * unit, standardised).ravel(), *slope * unit], atol=1e-4)
    step = rng.normal(size=8).astype(np.float32)
    moved = units.step_in_env_units(step.copy())
    expected = unit * (step[:6].reshape(2, 3) @ standardised + step[6:])
    np.testing.assert_allclose(moved[:6].reshape(2, 3) @ x + moved[6:], expected, atol=1e-3)
    np.testing.assert_allclose(units.standardised_weights(moved), step, atol=1e-3)


def measured(*batches, n_envs=None):
    moments = InputMoments(*np.zeros((5, batches[0].shape[1])))
    for batch in batches:
        moments = moments.joined_by(batch, True, n_envs)
    return moments


@given(seeds, st.lists(st.integers(50, 200), min_size=1, max_size=5))
def test_input_moments_are_the_mean_and_deviation_of_what_was_seen(seed, sizes):
    batches = [np.random.default_rng([seed, size]).normal(SHIFT, SCALE, (size, 3)) for size in sizes]
    moments, seen = measured(*batches), np.concatenate(batches)
    np.testing.assert_allclose((moments.centre - seen.mean(axis=0)) / SCALE, 0, atol=1e-9)
    np.testing.assert_allclose(moments.scale, seen.std(axis=0), rtol=1e-9)


@pytest.mark.parametrize("batch", [0, 1])
def test_outliers_constants_rare_features_and_clocks(batch):
    rows = np.zeros((2, 1000, 4))
    rows[..., 0], rows[..., 1], rows[..., 3] = (
        np.random.default_rng(0).normal(size=(2, 1000)),
        7,
        np.arange(2000).reshape(2, -1),
    )
    rows[batch, 5, 0], rows[batch, 9, 2] = 1e9, 1
    outlier, constant, rare, clock = measured(*rows).gain
    assert 0.7 < outlier < 1.05 and constant == 0 and rare == pytest.approx(30, rel=0.01)
    assert clock == pytest.approx(1 / np.arange(2000).std()) and measured(*rows, n_envs=1).gain[3] == 0


class Residual(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.first, self.second = th.nn.Linear(3, 8), th.nn.Linear(8, 8)

    def forward(self, observations):
        hidden = self.first(observations).tanh()
        return hidden + self.second(hidden)


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        *[(algorithm, "MlpPolicy", {}) for algorithm in ALL],
        (BaselineREINFORCE, "MlpPolicy", dict(natural_gradient=True, cg_max_steps=3)),
        (BaselineREINFORCE, SubclassedPolicy, {}),
        (BaselineREINFORCE, "MlpPolicy", dict(policy_kwargs=dict(features_extractor_class=Residual))),
        (BaselineREINFORCE, "MlpLstmPolicy", dict(policy_kwargs=dict(lstm_hidden_size=4))),
        (ActorCritic, "MlpPolicy", dict(actor_lambda=0.5, critic_lambda=0.5)),
    ],
)
@pytest.mark.parametrize("reward_scale", [1e-6, 1e6])
def test_the_same_experience_in_other_units_teaches_the_same_policy(algorithm, policy, settings, reward_scale):
    def learned(shift, scale, reward_scale):
        model = quick(algorithm, policy, Rescaled(Wander(), shift, scale, reward_scale), **settings)
        # The first actions are chosen before any unit is known. A last layer of zeros makes them the same.
        model.policy.action_net.weight.data.zero_()
        model._initial_fingerprints = fingerprints(model.policy)
        if algorithm in ONLINE:  # whose first updates are made before that, too
            rates = model.learning_rate, model.critic_learning_rate
            model.learning_rate = model.critic_learning_rate = 0.0
            model.learn(128).policy.optimizer.state.clear()
            model.critic_optimizer.state.clear()
            model.learning_rate, model.critic_learning_rate = rates
        model.learn(100, reset_num_timesteps=False)
        observations = th.tensor(shift + scale * np.linspace(-1, 1, 12).reshape(4, 3), dtype=th.float32)
        memory = ((th.zeros(1, 4, 4),) * 2, th.zeros(4)) if policy == "MlpLstmPolicy" else ()
        distribution = model.policy.get_distribution(observations, *memory)
        return (distribution[0] if memory else distribution).distribution.probs.detach().numpy() - 1 / 3

    plain, rescaled = learned(0, 1, 1), learned(SHIFT, SCALE, reward_scale)
    assert np.linalg.norm(rescaled - plain) < 0.05 * np.linalg.norm(plain)


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("policy", ["MlpPolicy", "StateDependentStdPolicy"])
def test_the_same_experience_in_other_action_bounds_teaches_the_same_policy(algorithm, policy):
    def learned(low, high):
        model = algorithm(policy, Dial(low, high), seed=0).learn(2000)
        return (model.predict(np.float32([[-1], [0], [1]]), deterministic=True)[0] - low) / (high - low) - 0.5

    plain = learned(-1, 1)
    for bounds in ((5, 35), (-2000, 2000), (-0.01, 0.01)):
        assert np.linalg.norm(learned(*bounds) - plain) < 0.02 * np.linalg.norm(plain)


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
@pytest.mark.parametrize(
    ("task", "steps", "score"), [(Market, 20_000, 0.8), (Thermostat, 20_000, 55), (Dial, 20_000, -0.3), (Spot, 25_000, -0.05)]
)
def test_tasks_in_raw_units_are_learned_and_handed_to_ppo(algorithm, task, steps, score):
    ppo = PPO("MlpPolicy", task(), seed=0)
    ppo.policy.load_state_dict(algorithm("MlpPolicy", task(), seed=0).learn(steps).policy.state_dict())
    assert evaluate_policy(ppo, ppo.get_env(), 30)[0] > score


def test_a_dict_of_prices_and_one_hot_states_is_learned():
    space = spaces.Dict(prices=Market.observation_space, noise=spaces.Discrete(50), constant=spaces.Box(0, 9e9, (1,)))
    env = gym.wrappers.TransformObservation(
        Market(), lambda prices: dict(prices=prices, noise=int(prices[1]) % 50, constant=np.float32([1e7])), space
    )
    model = BaselineREINFORCE("MultiInputPolicy", Monitor(env), seed=0).learn(30_000)
    assert evaluate_policy(model, model.get_env(), 30)[0] > 0.7


class Drifting(gym.ObservationWrapper):
    """Each feature grows by half and moves; the last is constant at first."""

    moved = False

    def observation(self, observation):
        return (1.5 * observation + 1 if self.moved else observation * [1, 1, 0]).astype(np.float32)


class Normed(BaseFeaturesExtractor):
    def __init__(self, observation_space, skip=False):
        super().__init__(observation_space, 3)
        self.skip, self.normalizer = skip, ObservationNormalizer(observation_space)
        self.layers = th.nn.Sequential(th.nn.Linear(3, 3), th.nn.BatchNorm1d(3))

    def forward(self, observations):
        standardised = self.normalizer(observations)
        return self.layers(standardised) + standardised if self.skip else self.layers(standardised)


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("auto_scale", [True, False])
@pytest.mark.parametrize(
    "policy_kwargs",
    [
        {},
        dict(features_extractor_class=ObservationNormalizer),
        dict(features_extractor_class=Normed),
        dict(features_extractor_class=Normed, features_extractor_kwargs=dict(skip=True)),
    ],
    ids=["plain", "normalizer", "batch norm", "skip"],
)
def test_new_statistics_leave_the_policy_and_the_critic_as_they_were(algorithm, auto_scale, policy_kwargs):
    env = Drifting(Wander())
    model = quick(algorithm, env=env, auto_scale=auto_scale, policy_kwargs=policy_kwargs).learn(200)
    observations = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32) * np.float32([1, 1, 0])
    before, statistics = outputs(model, observations), deepcopy(model.running_statistics)
    env.moved, model.learning_rate, model.critic_learning_rate = True, 0.0, 0.0
    np.testing.assert_allclose(outputs(model.learn(300), observations)[0], before[0], atol=1e-4)
    np.testing.assert_allclose(outputs(model, observations)[1], before[1], atol=1e-3)
    assert not auto_scale or str(statistics) != str(model.running_statistics)


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("policy_kwargs", [{}, dict(features_extractor_class=ObservationNormalizer)])
def test_weights_that_the_user_set_are_kept(algorithm, reloaded, policy_kwargs):
    env = Rescaled(Wander(action_space=TWO_FORCES), 2, 3, 100)
    model = quick(algorithm, env=env, learning_rate=0.0, critic_learning_rate=0.0, policy_kwargs=policy_kwargs)
    randomise(model.policy, 0.2)
    if reloaded:
        model.save(file := io.BytesIO())
        model = algorithm.load(file, env)
    observations = np.random.default_rng(0).uniform(-1, 5, (20, 3)).astype(np.float32)
    for before, after in zip(outputs(model, observations), outputs(model.learn(200), observations), strict=True):
        np.testing.assert_allclose(after, before, atol=1e-4)


def test_a_model_saved_before_it_learned_still_finds_its_units():
    REINFORCE("MlpPolicy", Market(), seed=0).save(file := io.BytesIO())
    direct = REINFORCE("MlpPolicy", Market(), seed=0).learn(1000)
    np.testing.assert_array_equal(weights(REINFORCE.load(file, Market()).learn(1000)), weights(direct))


def test_one_switch_or_sgd_leaves_sb3s_own_start():
    ppo = PPO("MlpPolicy", Dial(), seed=0)
    for settings in (dict(auto_scale=False), dict(policy_kwargs=dict(optimizer_class=th.optim.SGD))):
        np.testing.assert_array_equal(weights(REINFORCE("MlpPolicy", Dial(), 0.0, seed=0, **settings).learn(1)), weights(ppo))


def test_sigma_starts_at_a_share_of_the_range_unless_it_is_given():
    policy = REINFORCE("MlpPolicy", Dial(5, 35)).policy
    assert policy.action_net.bias.item() == 20 and policy.log_std.exp().item() == pytest.approx(0.3 * 30)
    assert REINFORCE("MlpPolicy", Dial(5, 35), policy_kwargs=dict(log_std_init=-1)).policy.log_std.item() == -1


@pytest.mark.parametrize(("n_actions", "share"), [(4, 0.3), (6, 0.2), (8, 0.15), (30, 0.15)])
def test_many_actions_start_with_less_noise_each(n_actions, share):
    policy = REINFORCE("MlpPolicy", Wander(action_space=spaces.Box(0, 10, (n_actions,)))).policy
    np.testing.assert_allclose(policy.log_std.exp().detach(), 10 * share, rtol=1e-6)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
@pytest.mark.parametrize("policy", ["MlpPolicy", SubclassedPolicy])
def test_an_integer_box_gets_whole_numbers(algorithm, policy):
    space, given = spaces.Box(0, 3, (2,), np.int64), []
    env = gym.wrappers.TransformAction(Wander(VECTOR, space), lambda action: given.append(action) or action, space)
    model = quick(algorithm, policy, env).learn(100)
    given.append(model.predict(np.zeros(3, np.float32))[0])
    assert all(action.dtype == np.int64 for action in given) and set(np.ravel(given)) == {0, 1, 2, 3}


def test_the_share_of_clipped_actions_is_logged():
    model = quick(REINFORCE, env=wander(action_space=TWO_FORCES), n_steps=2000, policy_kwargs=dict(log_std_init=0.0)).learn(1)
    assert model.logger.name_to_value["train/clipped_action_fraction"] == pytest.approx(0.317, abs=0.02)  # beyond one sigma


def test_an_online_learner_keeps_a_policy_that_it_was_handed():
    model = ActorCritic("MlpPolicy", Market(), seed=0)
    model.policy.load_state_dict(REINFORCE("MlpPolicy", Market(), seed=0).learn(20_000).policy.state_dict())
    assert evaluate_policy(model.learn(300), model.get_env(), 30)[0] > 0.8


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
def test_a_level_seen_in_one_long_episode_does_not_saturate_the_first_layer(algorithm):
    class Level(Wander):
        def reset(self, **kwargs):
            observation, info = super().reset(**kwargs)
            self.level = self.np_random.uniform(1, 3)
            return np.float32(self.level + 0.002 * observation), info

        def step(self, action):
            observation, *rest = super().step(action)
            return np.float32(self.level + 0.002 * observation), *rest

    policy = algorithm("MlpPolicy", Level(end_chance=0, limit=600), seed=0).learn(2400).policy
    assert policy.mlp_extractor.policy_net[0].weight.abs().max() < 2 > policy.mlp_extractor.value_net[0].weight.abs().max()


def test_what_a_constructor_loads_is_kept_and_what_it_draws_is_scaled():
    class Pretrained(SubclassedPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            randomise(self, 0.2)

    model = REINFORCE(Pretrained, Dial(), 0.0, seed=0)
    expected = deepcopy(model.policy)
    randomise(expected, 0.2)
    np.testing.assert_array_equal(weights(model.learn(1)), expected.parameters_to_vector())
    drawn = REINFORCE(SubclassedPolicy, Dial(5, 35), policy_kwargs=dict(ortho_init=False), seed=0)
    assert 12 < drawn.predict([0.0], deterministic=True)[0].item() < 28


def test_weights_set_after_a_first_rollout_was_stopped_are_kept():
    model = quick(ActorCritic, learning_rate=0.0, critic_learning_rate=0.0)
    model.learn(500, lambda *_: model.num_timesteps < 20)
    randomise(model.policy)
    np.testing.assert_array_equal(weights(model), weights(model.learn(300)))


@pytest.mark.parametrize("touched", [False, True])
def test_a_normalizer_keeps_the_policy_in_one_hot_states_seen_or_not(touched):
    model = BaselineREINFORCE(
        "MlpPolicy",
        "FrozenLake8x8-v1",
        0.0,
        critic_learning_rate=0.0,
        seed=0,
        policy_kwargs=dict(features_extractor_class=ObservationNormalizer),
    )
    randomise(model.policy) if touched else model.learn(1)
    before = outputs(model, np.arange(64))[0]
    np.testing.assert_allclose(outputs(model.learn(3000), np.arange(64))[0], before, atol=1e-6)


def test_prices_beside_an_image_are_scaled_and_the_cnns_features_are_not():
    space = spaces.Dict(image=IMAGE, prices=spaces.Box(2900, 3100, (2,)))
    model = quick(REINFORCE, "MultiInputPolicy", wander(observation_space=space), learning_rate=0.0, n_steps=192)
    first = model.policy.mlp_extractor.policy_net[0]
    drawn = first.weight.clone()
    n_steps = model.learn(1).num_timesteps
    ratios = (first.weight / drawn)[0].detach() * (n_steps + 64) / n_steps
    np.testing.assert_allclose(ratios, [1] * 256 + [12**0.5 / 200] * 2, rtol=0.15)


def test_a_critic_that_reads_a_shared_lstm_is_left_alone():
    policy_kwargs = dict(shared_lstm=True, enable_critic_lstm=False, lstm_hidden_size=8)
    policy = BaselineREINFORCE("MlpLstmPolicy", Market(), policy_kwargs=policy_kwargs, seed=0).learn(1).policy
    assert policy.mlp_extractor.value_net[0].weight.abs().max() < 2


def test_a_sigma_far_wider_than_the_bounds_is_pointed_out():
    with pytest.warns(UserWarning, match="log_std_init is in the env's units"):
        REINFORCE("MlpPolicy", Dial(-0.01, 0.01), policy_kwargs=dict(log_std_init=0))


@pytest.mark.parametrize("policy_kwargs", [{}, dict(features_extractor_class=ObservationNormalizer)])
def test_an_onnx_export_acts_as_predict_does_in_the_envs_units(policy_kwargs, tmp_path):
    model = REINFORCE("MlpPolicy", Rescaled(Dial(), 3000, 50), policy_kwargs=policy_kwargs, seed=0).learn(5000)
    inventory.export(model, path := tmp_path / "policy.onnx")
    observations = np.linspace(2950, 3050, 1000, dtype=np.float32)[:, None]
    inventory.check_export(model, path, observations)
    actions, _ = model.predict(observations, deterministic=True)
    assert np.ptp(actions) > 1


class Resting(gym.ObservationWrapper):
    """The last input lies at 0.5 with a trace of jitter, except in this share of the steps, when it is up to 1 more."""

    moving_share = 0.0

    def observation(self, observation):
        size = 1 if self.np_random.random() < self.moving_share else 1e-5
        return np.float32([*observation[:2], 0.5 + size * abs(observation[2])])


def test_an_input_that_rests_for_most_of_a_first_batch_is_scaled_by_its_movement():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1000, 1)) * np.where(np.arange(1000) < 800, 1e-7, 1)[:, None]
    assert measured(rows).scale == pytest.approx(rows.std())


def frozen(algorithm, env):
    """A model that only measures, after 1,000 steps, and its first layers."""
    rates = dict(learning_rate=0.0) | ({} if algorithm is REINFORCE else dict(critic_learning_rate=0.0))
    model = algorithm("MlpPolicy", env, seed=0, **rates).learn(1000)
    return model, [model.policy.mlp_extractor.policy_net[0], model.policy.mlp_extractor.value_net[0]][: len(rates)]


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("share", [0.3, 1])
def test_an_input_that_starts_to_move_does_not_swamp_its_layer(algorithm, share):
    (model, layers), at_rest = frozen(algorithm, env := Resting(Wander())), th.tensor([0.1, -0.2, 0.500005])
    before = [layer(at_rest).detach() for layer in layers]
    assert all(layer.weight[:, 2].norm() > 1e5 for layer in layers)
    env.moving_share = share
    model.learn(6000)
    deviation = (share / 3 - share**2 / 4) ** 0.5
    for layer, expected in zip(layers, before, strict=True):
        # SB3 draws each column with a norm of sqrt(2), and the scale may double before the next shrinking.
        assert 1 < layer.weight[:, 2].norm() * deviation < 4
        np.testing.assert_allclose(layer(at_rest).detach(), expected, atol=0.1)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
def test_recurring_spikes_leave_an_inputs_weights_alone(algorithm):
    model, _ = frozen(algorithm, env := Resting(Wander()))
    before, env.moving_share = weights(model), 0.02
    np.testing.assert_array_equal(weights(model.learn(20_000)), before)
    assert InputMoments(*model.running_statistics["inputs of mlp_extractor.policy_net.0"]).scale[2] > 1000 * 1e-5


@pytest.mark.parametrize(("steps_before", "size"), [(0, 1e5), (200, 0.2)])
def test_weights_that_the_user_set_are_kept_when_an_input_starts_to_move(steps_before, size):
    model = BaselineREINFORCE("MlpPolicy", env := Resting(Wander()), 0.0, critic_learning_rate=0.0, seed=0)
    randomise(model.learn(steps_before).policy, 0.2)
    model.policy.mlp_extractor.policy_net[0].weight.data[:, 2] = size
    before = weights(model.learn(200))
    env.moving_share = 1
    np.testing.assert_array_equal(weights(model.learn(4000)), before)


def test_estimating_a_gradient_leaves_the_policy_when_an_input_starts_to_move():
    model = quick(REINFORCE, env=(env := Resting(Wander()))).learn(200)
    before, env.moving_share = weights(model), 1
    for _ in range(20):
        model.estimate_gradient(fit_baseline=True)
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
def test_a_task_is_still_learned_once_an_idle_input_starts_to_move(algorithm):
    noise, size = np.random.default_rng(0), [1e-7]
    env = gym.wrappers.TransformObservation(
        Dial(), lambda seen: np.float32([*seen, size[0] * noise.normal()]), spaces.Box(-9, 9, (2,))
    )
    model = algorithm("MlpPolicy", env, seed=0).learn(2000)
    size[0] = 1
    assert evaluate_policy(model.learn(20_000), model.get_env(), 30)[0] > -0.3
