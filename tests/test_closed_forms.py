"""Properties of the mathematics, against torch and against definitions."""

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as d

from sb3_reinforce import ObservationNormalizer
from sb3_reinforce.estimators.returns import discounted_returns
from sb3_reinforce.policies.linear import lift_to_floor
from sb3_reinforce.shortcuts import closed_forms
from tests.helpers import VECTOR

seeds = st.integers(0, 2**31)
#: Each form, the width of its input, and torch's distributions for that input.
FORMS = {
    "coin": (closed_forms.Categorical(2), 2, lambda x: [d.Categorical(logits=x)]),
    "categorical": (closed_forms.Categorical(4), 4, lambda x: [d.Categorical(logits=x)]),
    "multi": (closed_forms.MultiCategorical([2, 3]), 5, lambda x: [d.Categorical(logits=part) for part in x.split([2, 3], 1)]),
    "bernoulli": (closed_forms.Bernoulli(3), 3, lambda x: [d.Bernoulli(logits=part) for part in x.T]),
    "gaussian": (closed_forms.Gaussian(2, -0.3), 4, lambda x: [d.Normal(x[:, i], (x[:, i + 2] - 0.3).exp()) for i in (0, 1)]),
}


@pytest.mark.parametrize("name", FORMS)
@given(seeds)
def test_closed_forms_agree_with_autograd(name, seed):
    form, width, distributions = FORMS[name]
    rng = np.random.default_rng(seed)
    output, other, change = rng.normal(size=(3, 6, width))
    actions, prepared = form.choose(output, form.noise(rng, (6,))), form.prepare(output)
    x, columns = th.tensor(output, requires_grad=True), th.tensor(actions, dtype=th.float64).reshape(6, -1).T

    def kl(new):
        return sum(map(d.kl_divergence, distributions(x.detach()), distributions(new), strict=False))

    log_prob = sum(part.log_prob(column) for part, column in zip(distributions(x), columns, strict=True))
    entropy = sum(part.entropy() for part in distributions(x))
    pairs = [
        (form.log_prob(prepared, actions), log_prob),
        (form.log_prob_slope(prepared, actions), th.autograd.grad(log_prob.sum(), x)[0]),
        (form.entropy(prepared), entropy),
        (form.entropy_slope(prepared), th.autograd.grad(entropy.sum(), x)[0]),
        (form.kl(prepared, form.prepare(other)), kl(th.tensor(other))),
        (form.fisher_product(prepared, change), th.autograd.functional.hvp(lambda y: kl(y).sum(), x, th.tensor(change))[1]),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", FORMS)
def test_samples_follow_the_distribution(name):
    form, width, distributions = FORMS[name]
    rng, n = np.random.default_rng(0), 100_000
    output = rng.normal(size=(1, width))
    samples = form.choose(output.repeat(n, 0), form.noise(rng, (n,))).reshape(n, -1)
    for column, distribution in zip(samples.T, distributions(th.tensor(output)), strict=True):
        if name == "gaussian":
            below = [(column < point).mean() for point in distribution.icdf(th.tensor([0.1, 0.5, 0.8])).numpy()]
            np.testing.assert_allclose(below, [0.1, 0.5, 0.8], atol=0.006)
        else:
            shares = np.bincount(column.astype(int)) / n
            np.testing.assert_allclose(shares, distribution.log_prob(th.arange(len(shares)).double()).exp(), atol=0.006)


@given(seeds, st.integers(2, 8), st.floats(0.01, 0.99))
def test_the_floor_lifts_the_small_and_scales_the_rest_alike(seed, size, share):
    floor = share / size
    probabilities = np.random.default_rng(seed).dirichlet(np.full(size, 0.3), 5)
    for before, after in zip(probabilities, lift_to_floor(probabilities, floor), strict=True):
        scale = after.max() / before.max()
        assert after.sum() == pytest.approx(1)
        np.testing.assert_allclose(after, np.maximum(floor, scale * before))


@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=8), min_size=1, max_size=5), st.floats(0, 1), seeds)
def test_no_return_crosses_an_episode_boundary(episodes, gamma, seed):
    tails = np.random.default_rng(seed).normal(size=len(episodes))
    expected = [
        sum(gamma**k * reward for k, reward in enumerate([*rewards[t:], tail]))
        for rewards, tail in zip(episodes, tails, strict=True)
        for t in range(len(rewards))
    ]
    lengths = np.array([len(rewards) for rewards in episodes])
    np.testing.assert_allclose(discounted_returns(np.concatenate(episodes), lengths, gamma, tails), expected, atol=1e-9)


@given(seeds, st.lists(st.integers(2, 30), min_size=1, max_size=6))
def test_the_normalizer_holds_the_moments_of_all_it_saw(seed, sizes):
    rng, normalizer = np.random.default_rng(seed), ObservationNormalizer(VECTOR)
    batches = [rng.normal([0, 500, -3], [1, 20, 0.01], (size, 3)) for size in sizes]
    for batch in batches:
        normalizer.update(normalizer.moments(batch))
    seen = np.concatenate(batches)
    np.testing.assert_allclose(normalizer.mean, seen.mean(axis=0), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(normalizer.std, np.sqrt(seen.var(axis=0) + 1e-8), rtol=1e-3)
