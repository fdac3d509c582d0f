"""``CachedEncoder`` gives its module's results and gradients, for less work and in bounded memory."""

import gc
import pickle
import weakref
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from examples import tsp
from sb3_reinforce import BaselineREINFORCE, CachedEncoder, ObservationNormalizer
from tests.helpers import quick, weights


def counted(module, **kwargs):
    """The cached module, an independent copy of it, and a list of the rows in each pass of the first."""
    rows, twin = [], deepcopy(module)
    module.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    return CachedEncoder(module, **kwargs), twin, rows


def attention():
    th.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8), nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True))


PROBLEMS = th.rand(6, 5, 2, generator=th.Generator().manual_seed(0))
picks = st.lists(st.integers(0, 5), min_size=1, max_size=12)


@given(picks)
def test_results_and_gradients_are_the_modules_for_one_pass_over_the_distinct_rows(chosen):
    (cached, twin, rows), x = counted(attention()), PROBLEMS[chosen]
    coefficients = th.randn(len(x), 5, 8)
    for module in (cached, twin):
        (module(x) * coefficients).sum().backward()
    assert rows == [len(set(chosen))]
    th.testing.assert_close(cached(x), twin(x))
    th.testing.assert_close(
        *([weight.grad for weight in module.parameters()] for module in (cached, twin)), atol=1e-4, rtol=1e-4
    )


@given(st.lists(picks, min_size=1, max_size=4), st.sampled_from([th.no_grad, th.inference_mode]))
def test_while_acting_a_row_is_encoded_once_over_all_calls(calls, mode):
    cached, twin, rows = counted(attention())
    with mode():
        for chosen in calls:
            th.testing.assert_close(output := cached(PROBLEMS[chosen]), twin(PROBLEMS[chosen]))
            output.zero_()  # the caller may do as it likes with a result
    assert sum(rows) == len({row for chosen in calls for row in chosen})


def step(module):
    module.weight.grad = th.ones_like(module.weight)
    th.optim.SGD(module.parameters(), 0.1).step()


@pytest.mark.parametrize(
    "change",
    [
        step,
        lambda module: module.weight.data.add_(1),
        lambda module: module.bias.detach().numpy().fill(3),
        lambda module: module.running_mean.add_(1),
        lambda module: setattr(module, "weight", nn.Parameter(th.full((5,), 2.0))),
    ],
)
def test_any_change_of_a_weight_or_buffer_is_noticed(change):
    cached = CachedEncoder(module := nn.BatchNorm1d(5)).eval()
    with th.no_grad():
        before = cached(PROBLEMS)
        change(module)
        th.testing.assert_close(cached(PROBLEMS), module(PROBLEMS))
        assert not th.allclose(before, module(PROBLEMS))


def test_rows_of_equal_bytes_but_another_shape_or_type_are_told_apart():
    cached = CachedEncoder(nn.Identity())
    with th.no_grad():
        for x in (th.zeros(2, 4), th.zeros(2, 2, 2), th.zeros(2, 2, 2, dtype=th.int32), th.arange(3), th.zeros(0, 4)):
            th.testing.assert_close(cached(x), x)


@pytest.mark.parametrize("module", [nn.Dropout(0.5), nn.BatchNorm1d(5), nn.TransformerEncoderLayer(2, 1, batch_first=True)])
def test_a_module_whose_rows_are_not_independent_in_training_is_simply_called(module):
    x, outputs = PROBLEMS[[0, 0, 0, 1]], []
    for one in (CachedEncoder(deepcopy(module)), module):
        th.manual_seed(0)
        outputs.append(one(x))
    th.testing.assert_close(*outputs)


def test_an_input_that_needs_a_gradient_gets_its_own_in_every_row():
    x = th.ones(3, 2, requires_grad=True)
    CachedEncoder(nn.Tanh())(x).sum().backward()
    np.testing.assert_allclose(x.grad, np.full((3, 2), 1 - np.tanh(1) ** 2), rtol=1e-6)


def test_memory_is_bounded():
    cached, kept = CachedEncoder(nn.Linear(2, 1000), max_bytes=100_000), []
    with th.no_grad():
        for _ in range(52):
            cached(th.rand(4, 2))
            kept += map(weakref.ref, cached._memory.rows.values() if cached._memory else ())
    gc.collect()
    assert 0 < sum(row().nbytes for row in kept if row() is not None) <= 100_000


def test_kept_results_are_not_saved_or_exported():
    cached = CachedEncoder(nn.Linear(2, 1000))
    size = len(pickle.dumps(cached))
    with th.no_grad():
        cached(PROBLEMS)
        assert len(pickle.dumps(cached)) < 1.1 * size
        th.testing.assert_close(th.export.export(cached, (PROBLEMS,)).module()(PROBLEMS + 1), cached.module(PROBLEMS + 1))


def test_a_module_that_returns_anything_else_is_refused():
    with pytest.raises(ValueError, match="one tensor, with a row for each"):
        CachedEncoder(nn.LSTM(2, 2))(PROBLEMS)


def test_the_tsp_policy_has_the_uncached_gradient_and_survives_saving(monkeypatch, tmp_path):
    monkeypatch.setattr(tsp, "N_INSTANCES", 3)
    gradients, rows = [], []
    for cached in (False, True):
        model = tsp.make_model(seed=0)
        pointer = model.policy.features_extractor
        pointer.encoder.module.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
        pointer.encoder = pointer.encoder if cached else pointer.encoder.module
        rows.clear()
        gradients.append(np.concatenate([part.ravel() for part in model.estimate_gradient().values()]))
    np.testing.assert_allclose(*gradients, atol=1e-4 * np.abs(gradients[0]).max())
    assert [count for count in rows if count > 1] == [3, 3]  # once to act, and once to differentiate
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        *(tsp.greedy_tours(one, 5)[0] for one in (model, BaselineREINFORCE.load(tmp_path / "model")))
    )


def test_a_tours_rewards_add_up_to_its_closed_length():
    tours, lengths = tsp.greedy_tours(tsp.make_model(seed=0), 5)
    assert {len(np.unique(tour, axis=0)) for tour in tours} == {tsp.N_CITIES}
    np.testing.assert_allclose(lengths, np.linalg.norm(tours - np.roll(tours, 1, axis=1), axis=2).sum(axis=1), rtol=1e-5)


def test_one_row_of_a_column_is_encoded():
    cached, column = CachedEncoder(nn.Embedding(5, 3)), th.ones(1, 4, dtype=th.long)[:, 0]
    assert th.equal(cached(column), cached.module.weight[1:2])


def test_a_normaliser_inside_it_is_updated_as_it_is_outside():
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space, wrap):
            super().__init__(space, 4)
            self.layers = wrap(nn.Sequential(ObservationNormalizer(space), nn.Linear(3, 4)))

        def forward(self, observations):
            return self.layers(observations)

    def learned(wrap):
        policy_kwargs = dict(features_extractor_class=Extractor, features_extractor_kwargs=dict(wrap=wrap))
        policy_kwargs["optimizer_class"] = th.optim.SGD  # Adam would magnify the rounding in a gradient of nearly 0
        return weights(quick(BaselineREINFORCE, policy_kwargs=policy_kwargs, auto_scale=True).learn(40))

    np.testing.assert_allclose(learned(CachedEncoder), learned(nn.Sequential), atol=1e-6)


@pytest.mark.parametrize("dtype", [th.float32, th.bfloat16])
@th.no_grad()
def test_a_change_of_a_large_integer_or_of_a_shape_is_noticed(dtype):
    module, x = nn.Linear(2, 2, dtype=dtype), th.zeros(1, 2, dtype=dtype)
    module.register_buffer("count", th.tensor([[2**24, 0]]))
    module.register_forward_hook(lambda *_: module.count.sum(dim=0, keepdim=True))
    cached = CachedEncoder(module)
    assert cached(x).tolist() == [[2**24, 0]]
    module.count += 1
    assert cached(x).tolist() == [[2**24 + 1, 1]]
    module.count = module.count.T
    assert cached(x).tolist() == [[2**24 + 2]]
