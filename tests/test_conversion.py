"""A network that was drawn at random is converted to the env's units, once. One that was loaded or trained is kept."""

import io
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from torch import nn

from benchmarks import trials
from benchmarks.tasks import Dial, Inventory, Market, Rescaled
from examples.inventory import base_stock
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from tests.helpers import SubclassedPolicy, quick, randomise, wander, weights

FROZEN = dict(learning_rate=0.0, critic_learning_rate=0.0)


def first_outputs(model, observations):
    return model.policy.mlp_extractor.policy_net[0](th.as_tensor(observations)).detach()


def redrawn(initialise):
    return lambda policy: [initialise(layer.weight) for layer in policy.modules() if isinstance(layer, nn.Linear)]


@pytest.mark.parametrize("policy_kwargs", [{}, dict(activation_fn=nn.ReLU), dict(activation_fn=nn.ReLU, ortho_init=False)])
@pytest.mark.parametrize(
    "initialise",
    [lambda policy: None, trials.nudge_a_bias, *map(redrawn, (nn.init.xavier_uniform_, nn.init.kaiming_normal_))],
    ids=["untouched", "nudged", "xavier", "kaiming"],
)
@pytest.mark.parametrize(("shift", "scale"), [(5000, 1000), (0, 1000), (50, 1)])
def test_any_random_start_is_converted(policy_kwargs, initialise, shift, scale):
    model = REINFORCE("MlpPolicy", Rescaled(trials.cartpole(), shift, scale), 0.0, policy_kwargs=policy_kwargs, seed=0)
    initialise(model.policy)
    observations = model.learn(1).rollout_buffer.observations
    outputs = first_outputs(model, observations)
    assert 0.1 < outputs.std(dim=0).median() < 3 and outputs.mean(dim=0).abs().max() < 1


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("way", ["load", "set_parameters", "load_state_dict"])
@pytest.mark.parametrize("policy_kwargs", [{}, dict(features_extractor_class=ObservationNormalizer)])
def test_loaded_weights_are_never_converted(algorithm, way, policy_kwargs):
    source, model = (quick(algorithm, env=Market(), policy_kwargs=policy_kwargs, seed=seed, **FROZEN) for seed in (0, 1))
    if way == "load":
        source.save(file := io.BytesIO())
        model = algorithm.load(file, Market())
    elif way == "set_parameters":
        model.set_parameters(source.get_parameters())
    else:
        model.policy.load_state_dict(source.policy.state_dict())
    np.testing.assert_array_equal(weights(model.learn(200)), weights(source))


def test_parameters_that_were_refused_do_not_count_as_loaded():
    model = quick(REINFORCE, env=Market())
    with pytest.raises(ValueError, match="do not match"):
        model.set_parameters({"policy": model.policy.state_dict()})
    np.testing.assert_array_equal(weights(model.learn(1)), weights(quick(REINFORCE, env=Market()).learn(1)))


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (5000, 1000), (0, 1e-3)])
def test_a_cloned_expert_is_kept_in_any_units(algorithm, shift, scale):
    model = algorithm("MlpPolicy", Rescaled(trials.cartpole(), shift, scale), seed=0, **FROZEN)
    trials.clone_expert(model, shift, scale)
    before = deepcopy(model.policy.mlp_extractor)
    after = model.learn(1).learn(1).policy.mlp_extractor
    th.testing.assert_close(after.policy_net.state_dict(), before.policy_net.state_dict(), rtol=0, atol=0)


def test_the_fresh_critic_beside_a_cloned_expert_is_converted():
    trials.clone_expert(model := BaselineREINFORCE("MlpPolicy", trials.raw_cartpole(), seed=0), 5000, 1000)
    observations = th.tensor(model.learn(1).rollout_buffer.observations)
    assert model.policy.mlp_extractor.value_net[0](observations).abs().median() < 2


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_an_expert_that_was_cloned_on_large_raw_inputs_is_kept(activation):
    model = REINFORCE("MlpPolicy", env := Inventory(), 0.0, policy_kwargs=dict(activation_fn=activation), seed=0)
    seen = [env.reset(seed=0)[0]]
    for step in range(1000):
        seen.append(env.step(base_stock(seen[-1]) * env.np_random.uniform(0.5, 1.5, 3))[0] if step % 52 else env.reset()[0])
    observations, targets = th.tensor(np.array(seen)), th.tensor(np.float32([*map(base_stock, seen)]))
    optimizer = th.optim.Adam(model.policy.parameters(), 3e-3)
    for _ in range(400):
        (model.policy.get_distribution(observations).distribution.mean - targets).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    np.testing.assert_array_equal(weights(model), weights(model.learn(1)))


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


@pytest.mark.parametrize(("change", "said"), [(lambda policy: None, "were converted"), (randomise, "kept as they are")])
def test_the_log_says_once_what_was_done_and_with_which_settings(change, said, capsys):
    model = REINFORCE("MlpPolicy", wander(4), verbose=1, seed=0)
    change(model.policy)
    model.learn(1).learn(1)
    printed = capsys.readouterr().out
    assert printed.count(said) == 1 and "learning_rate=0.01, n_steps=128" in printed
