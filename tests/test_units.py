"""Learning does not depend on the env's units, and a statistic never changes the policy."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks.tasks import Dial, Market, Rescaled, Spot, Thermostat
from examples import inventory
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.scaling.units import Units
from tests.helpers import ALL, IMAGE, ONLINE, TWO_FORCES, VECTOR, SubclassedPolicy, Wander, quick, randomise, wander, weights

seeds = st.integers(0, 2**31)
powers_of_ten = st.floats(-6, 6).map(lambda power: 10**power)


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


class Residual(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.first, self.second = th.nn.Linear(3, 8), th.nn.Linear(8, 8)

    def forward(self, observations):
        hidden = self.first(observations).tanh()
        return hidden + self.second(hidden)


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        *[(algorithm, "MlpPolicy", {}) for algorithm in ALL],
        (BaselineREINFORCE, "LinearPolicy", {}),
        (BaselineREINFORCE, "MlpPolicy", dict(natural_gradient=True, cg_max_steps=3)),
        (BaselineREINFORCE, SubclassedPolicy, {}),
        (BaselineREINFORCE, "MlpPolicy", dict(policy_kwargs=dict(features_extractor_class=Residual))),
        (BaselineREINFORCE, "MlpLstmPolicy", dict(policy_kwargs=dict(lstm_hidden_size=4))),
        (ActorCritic, "MlpPolicy", dict(actor_lambda=0.5, critic_lambda=0.5)),
    ],
)
@settings(max_examples=4)
@given(st.integers(0, 99), st.floats(-100, 100), powers_of_ten, powers_of_ten)
def test_the_same_experience_in_other_units_teaches_the_same_policy(
    algorithm, policy, options, seed, shift, scale, reward_scale
):
    def learned(shift, scale, reward_scale):
        shift = 0 if policy == "LinearPolicy" else shift  # it has no bias
        env = Rescaled(Wander(), shift, scale, reward_scale)
        env.observation_space = spaces.Box(np.float32(shift - scale), np.float32(shift + scale))
        model = quick(algorithm, policy, env, seed=seed, **options)
        # The first actions are chosen before any unit is known. A last layer of zeros makes them the same.
        model.policy.action_net.weight.data.zero_()
        model.learn(200 if algorithm in ONLINE else 60)
        observations = th.tensor(shift + scale * np.linspace(-1, 1, 12).reshape(4, 3), dtype=th.float32)
        memory = ((th.zeros(1, 4, 4),) * 2, th.zeros(4)) if policy == "MlpLstmPolicy" else ()
        distribution = model.policy.get_distribution(observations, *memory)
        return (distribution[0] if memory else distribution).distribution.probs.detach().numpy() - 1 / 3

    scales = scale * np.array([1, 1e-2, 50])
    plain, rescaled = learned(0, np.ones(3), 1), learned(shift * scales * [1, -1, 0], scales, reward_scale)
    assert np.linalg.norm(rescaled - plain) < 0.02 * np.linalg.norm(plain)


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
    assert not auto_scale or str(statistics.inputs) != str(model.running_statistics.inputs)


def test_one_switch_or_sgd_leaves_sb3s_own_start():
    ppo = PPO("MlpPolicy", Dial(), seed=0)
    for options in (dict(auto_scale=False), dict(policy_kwargs=dict(optimizer_class=th.optim.SGD))):
        np.testing.assert_array_equal(weights(REINFORCE("MlpPolicy", Dial(), 0.0, seed=0, **options).learn(1)), weights(ppo))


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


class Erratic(gym.ObservationWrapper):
    """After the first episodes, the inputs do what ``change`` makes of them."""

    change = None

    def observation(self, observation):
        return np.float32(self.change(observation, self.np_random) if self.change else observation * [1, 1e-5, 0])


CHANGES = [
    lambda seen, rng: seen * (100 if rng.random() < 0.3 else 1),
    lambda seen, rng: np.where(rng.random(3) < 0.2, -999, seen),
    lambda seen, rng: 5000 + 1000 * seen,
    lambda seen, rng: np.zeros(3),
]


@settings(max_examples=20)
@given(st.sampled_from(ALL[:2] + ONLINE), st.sampled_from(CHANGES), st.booleans(), powers_of_ten, st.integers(0, 99))
def test_at_a_rate_of_0_nothing_changes_the_policy_after_the_first_batch(algorithm, change, continuous, reward_scale, seed):
    env = Rescaled(erratic := Erratic(Wander(action_space=TWO_FORCES) if continuous else Wander()))
    model = quick(algorithm, env=env, learning_rate=0.0, seed=seed).learn(1)
    before = {name: weight.clone() for name, weight in model.policy.named_parameters() if "value" not in name}
    erratic.change, env.reward_scale = change, reward_scale
    after = model.learn(150).learn(150).policy.state_dict()
    assert all(th.equal(weight, after[name]) for name, weight in before.items())


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
def test_a_task_is_still_learned_once_an_idle_input_starts_to_move(algorithm):
    noise, size = np.random.default_rng(0), [1e-7]
    env = gym.wrappers.TransformObservation(
        Dial(), lambda seen: np.float32([*seen, size[0] * noise.normal()]), spaces.Box(-9, 9, (2,))
    )
    model = algorithm("MlpPolicy", env, seed=0).learn(2000)
    size[0] = 1
    assert evaluate_policy(model.learn(20_000), model.get_env(), 30)[0] > -0.3
