"""A GPU learns what the CPU learns. These run under ``make test-gpu``."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from examples import tsp
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from tests.helpers import ALL, IMAGE, VECTOR, OverridingPolicy, quick, wander, weights
from tests.test_options import OFFERED, REFUSED, build, pairs
from tests.test_torch_features import Gated

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU, and --gpu")
#: The options that change the network, and so what must be on the device.
NETWORKS = {"linear", "masks", "lstm", "custom", "gsde", "normalizer"}


def settings():
    alone = [(algorithm, name) for algorithm, offered in OFFERED.items() for name in offered.split()]
    for algorithm, *names in [*alone, *(pair.values for pair in pairs())]:
        if len(names) == 1 or (NETWORKS & set(names) and set(names) not in REFUSED):
            yield pytest.param(algorithm, names, id="-".join([algorithm.__name__, *names]))


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(("algorithm", "names"), list(settings()))
def test_an_option_learns_on_a_gpu_and_loads_on_either_device(algorithm, names):
    model = build(algorithm, *names, device="cuda")
    before = weights(model)
    model.learn(12).learn(12).save(file := io.BytesIO())
    assert model.policy.device.type == "cuda" and 0 < np.abs(weights(model) - before).max() < np.inf
    observations = model.env.reset()
    for device in ("cpu", "cuda"):
        loaded = algorithm.load(file, model.env, device=device)
        np.testing.assert_allclose(*(one.predict(observations, deterministic=True)[0] for one in (model, loaded)), atol=1e-4)
        assert np.isfinite(weights(loaded.learn(1))).all()


@pytest.mark.parametrize(
    ("algorithm", "policy", "space", "arguments"),
    [
        *[(algorithm, "MlpPolicy", VECTOR, {}) for algorithm in ALL],
        (BaselineREINFORCE, "CnnPolicy", IMAGE, {}),
        (BaselineREINFORCE, "MultiInputPolicy", spaces.Dict(image=IMAGE, state=spaces.Discrete(3)), {}),
        (BaselineREINFORCE, "MlpLstmPolicy", VECTOR, {}),
        (BaselineREINFORCE, "MlpPolicy", VECTOR, dict(natural_gradient=True, cg_max_steps=3)),
        (BaselineREINFORCE, "MlpLstmPolicy", VECTOR, dict(natural_gradient=True, cg_max_steps=3)),
        (ActorCritic, "MlpPolicy", VECTOR, dict(actor_lambda=0.5, critic_lambda=0.5)),
    ],
)
def test_a_gpu_makes_the_cpus_update(algorithm, policy, space, arguments):
    changes = []
    for device in ("cpu", "cuda"):
        sgd = dict(optimizer_class=th.optim.SGD)  # Adam would magnify the rounding in a gradient of nearly 0
        model = quick(algorithm, policy, wander(observation_space=space), policy_kwargs=sgd, device=device, **arguments)
        changes.append(weights(model) - weights(model.learn(10)))
    assert np.linalg.norm(changes[0] - changes[1]) < 0.01 * np.linalg.norm(changes[0])


def test_auto_takes_the_gpu_for_a_cnn_and_not_for_a_small_mlp():
    assert quick(REINFORCE, "CnnPolicy", wander(observation_space=IMAGE), device="auto").policy.device.type == "cuda"
    assert quick(REINFORCE, device="auto").policy.device.type == "cpu"


@pytest.mark.parametrize("policy", ["MlpPolicy", OverridingPolicy])
def test_a_state_outside_the_space_is_refused_and_leaves_the_gpu_usable(policy):
    model = quick(REINFORCE, policy, wander(observation_space=spaces.Discrete(4)), device="cuda")
    before = weights(model)
    with pytest.raises(ValueError, match="outside the observation space"):
        model.predict(-1)
    model.env.envs[0].unwrapped.observation_space = spaces.Discrete(1, start=4)
    with pytest.raises(ValueError, match="outside the observation space"):
        model.learn(1)
    np.testing.assert_array_equal(weights(model), before)


def test_the_attention_example_learns_and_tours_on_a_gpu():
    model = tsp.make_model(0)
    before = tsp.greedy_tours(model, 200)[1].mean()
    assert model.device.type == "cuda"
    assert tsp.greedy_tours(model.learn(200_000), 200)[1].mean() < before - 1


@pytest.mark.parametrize("natural_gradient", [False, True])
def test_a_gru_in_an_extractor_learns_on_a_gpu_whatever_the_precision(natural_gradient, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn.conv, "fp32_precision", "tf32")
    settings = dict(natural_gradient=natural_gradient, policy_kwargs=dict(features_extractor_class=Gated), device="cuda")
    model = quick(BaselineREINFORCE, **settings)
    assert 0 < np.abs(weights(model) - weights(model.learn(40))).max() < np.inf


def test_an_lstm_on_a_gpu_remembers_across_a_cut():
    model = quick(BaselineREINFORCE, "MlpLstmPolicy", wander(2, end_chance=0, limit=99), whole_episodes=False, device="cuda")
    assert model.learn(64).rollout_buffer.get().memories.any()
