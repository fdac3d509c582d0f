"""Every update equals the book's, recomputed step by step from recorded transitions."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th

from sb3_reinforce import REINFORCE, ActorCritic, AllActionsPolicyGradient, AverageRewardActorCritic, BaselineREINFORCE
from tests.helpers import (
    THREE_CHOICES,
    TWO_FORCES,
    OverridingPolicy,
    SubclassedPolicy,
    Tape,
    episodes_of,
    randomise,
    textbook,
    wander,
    weights,
)

ALPHA, ALPHA_W, GAMMA = 0.004, 0.02, 0.8

cases = pytest.mark.parametrize(
    ("policy", "action_space", "n_envs"),
    [
        ("LinearPolicy", THREE_CHOICES, 1),
        ("LinearPolicy", TWO_FORCES, 3),
        ("MlpPolicy", THREE_CHOICES, 3),
        ("MlpPolicy", TWO_FORCES, 1),
        (SubclassedPolicy, TWO_FORCES, 2),
        (OverridingPolicy, THREE_CHOICES, 2),
    ],
)


class Book:
    """A copy of a policy, with one-observation gradients from SB3's distributions and autograd."""

    def __init__(self, model):
        self.policy = deepcopy(model.policy)
        self.parameters = list(self.policy.parameters())
        if model.q_net is not None:
            self.q_net = deepcopy(model.q_net)
            self.parameters += self.q_net.parameters()

    def gradient(self, scalar):
        return th.cat([part.ravel() for part in th.autograd.grad(scalar, self.parameters, materialize_grads=True)])

    def pi(self, step):
        return self.policy.get_distribution(th.tensor(step.observation[None]))

    def score(self, step):
        return self.gradient(self.pi(step).log_prob(th.tensor(step.action)[None]).sum())

    def v(self, observation):
        return self.policy.predict_values(th.tensor(observation[None])).sum()

    def v_next(self, step):
        return 0.0 if step.terminated else self.v(step.successor).item()

    def move(self, change):
        moved = th.nn.utils.parameters_to_vector(self.parameters).detach() + change
        th.nn.utils.vector_to_parameters(moved, self.parameters)


def record(algorithm, policy, action_space, n_envs, n_steps_in_all=None, **kwargs):
    if algorithm is not REINFORCE and kwargs.get("baseline") is None:
        kwargs.setdefault("critic_learning_rate", ALPHA_W)
    if algorithm is not AverageRewardActorCritic:
        kwargs.setdefault("gamma", GAMMA)
    policy_kwargs = {} if policy == "LinearPolicy" else dict(net_arch=[4, 3])
    model = textbook(algorithm, policy, wander(n_envs, action_space=action_space), ALPHA, policy_kwargs, **kwargs)
    randomise(th.nn.ModuleList([model.policy, model.q_net]), 0.3)
    book, start, tape = Book(model), weights(model), Tape(None if n_steps_in_all else 8)
    model.learn(n_steps_in_all or 10**6, tape)
    steps = [step for rollout in tape.rollouts for row in rollout for step in row]
    assert any(step.terminated for step in steps) and any(step.truncated for step in steps)
    return model, book, start, tape.rollouts


def assert_agrees(model, book, start):
    expected = weights(book) - start
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(weights(model) - start, expected, atol=3e-6, rtol=1e-4)


def returns_of(episode, tail=0.0):
    rewards = [step.reward for step in episode] + [tail]
    return [sum(GAMMA**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(episode))]


def counted(rollout, n_episodes=1):
    return [episode for env in range(len(rollout[0])) for episode in episodes_of(rollout, env)[:n_episodes]]


@cases
@pytest.mark.parametrize("discount", [False, True])
def test_reinforce(policy, action_space, n_envs, discount):
    model, book, start, rollouts = record(REINFORCE, policy, action_space, n_envs, n_episodes=2, discount_gradient=discount)
    for rollout in rollouts:
        terms = [
            (GAMMA**t if discount else 1) * g * book.score(step)
            for episode in counted(rollout, 2)
            for t, (step, g) in enumerate(zip(episode, returns_of(episode), strict=True))
        ]
        book.move(ALPHA * sum(terms) / (2 * n_envs))
    assert_agrees(model, book, start)


@pytest.mark.parametrize("discount", [False, True])
@pytest.mark.parametrize("action_space", [THREE_CHOICES, TWO_FORCES])
def test_reinforce_against_the_closed_form_scores(action_space, discount):
    model, book, _, rollouts = record(REINFORCE, "LinearPolicy", action_space, 1, discount_gradient=discount)
    theta = book.policy.action_net.weight.detach().numpy().astype(float)
    for (episode,) in map(counted, rollouts):
        change = 0
        for t, ((x, action, *_), g) in enumerate(zip(episode, returns_of(episode), strict=True)):
            if action_space is THREE_CHOICES:
                factor = np.eye(3)[action] - np.exp(theta @ x) / np.exp(theta @ x).sum()
            else:
                mu, sigma = theta[:2] @ x, np.exp(theta[2:] @ x)
                factor = np.concatenate([(action - mu) / sigma**2, (action - mu) ** 2 / sigma**2 - 1])
            change += (GAMMA**t if discount else 1) * g * np.outer(factor, x)
        theta += ALPHA * change
    np.testing.assert_allclose(model.policy.action_net.weight.detach(), theta, atol=1e-6)


@cases
def test_n_steps_finishes_the_episode_and_divides_by_the_quota(policy, action_space, n_envs):
    model, book, start, rollouts = record(REINFORCE, policy, action_space, n_envs, n_steps=6, ent_coef=0.7)
    for rollout in rollouts:
        change = 0
        for env in range(n_envs):
            made = 0
            for episode in episodes_of(rollout, env):
                if made < 6:
                    for step, g in zip(episode, returns_of(episode), strict=True):
                        change += g * book.score(step) + 0.7 * book.gradient(book.pi(step).entropy().sum())
                made += len(episode)
        book.move(ALPHA * change / (6 * n_envs))
    assert_agrees(model, book, start)


def test_without_reward_to_go_every_step_gets_g0_and_no_discount():
    model, book, start, rollouts = record(REINFORCE, "MlpPolicy", THREE_CHOICES, 1, reward_to_go=False, discount_gradient=True)
    for (episode,) in map(counted, rollouts):
        book.move(ALPHA * returns_of(episode)[0] * sum(map(book.score, episode)))
    assert_agrees(model, book, start)


def test_batch_normalisation_is_the_tutorials():
    model, book, start, rollouts = record(REINFORCE, "MlpPolicy", THREE_CHOICES, 2, normalize_advantage="batch")
    for episodes in map(counted, rollouts):
        returns = np.concatenate([returns_of(episode) for episode in episodes])
        scores = [book.score(step) for episode in episodes for step in episode]
        book.move(ALPHA * sum(a * s for a, s in zip((returns - returns.mean()) / returns.std(), scores, strict=True)) / 2)
    assert_agrees(model, book, start)


@cases
@pytest.mark.parametrize("bootstrap", [None, False])
@pytest.mark.parametrize("stepwise", [False, True])
def test_reinforce_with_baseline(policy, action_space, n_envs, bootstrap, stepwise):
    settings = dict(bootstrap_truncated=bootstrap, stepwise=stepwise, discount_gradient=True)
    model, book, start, rollouts = record(BaselineREINFORCE, policy, action_space, n_envs, **settings)
    for episodes in map(counted, rollouts):
        returns = [returns_of(episode, book.v_next(episode[-1]) if bootstrap is None else 0.0) for episode in episodes]
        change = 0
        for t in range(max(map(len, episodes))):
            for episode, g in zip(episodes, returns, strict=True):
                if t < len(episode):
                    value = book.v(episode[t].observation)
                    delta = g[t] - value.item()
                    change += delta * (ALPHA_W * book.gradient(value) + ALPHA * GAMMA**t * book.score(episode[t])) / n_envs
            if stepwise:
                book.move(change)
                change = 0
        book.move(change)
    assert_agrees(model, book, start)


@cases
def test_stepwise_reinforce_takes_each_score_at_the_current_theta(policy, action_space, n_envs):
    model, book, start, rollouts = record(REINFORCE, policy, action_space, n_envs, stepwise=True)
    for episodes in map(counted, rollouts):
        for t in range(max(map(len, episodes))):
            book.move(ALPHA * sum(returns_of(e)[t] * book.score(e[t]) for e in episodes if t < len(e)) / n_envs)
    assert_agrees(model, book, start)


def test_the_auto_rate_is_a_tenth_over_the_mean_square_feature():
    settings = dict(stepwise=True, critic_learning_rate="auto", bootstrap_truncated=False)
    model, book, _, rollouts = record(BaselineREINFORCE, "LinearPolicy", THREE_CHOICES, 1, **settings)
    w, squares = book.policy.value_net.weight.detach().numpy()[0].astype(float), []
    for (episode,) in map(counted, rollouts):
        for (x, *_), g in zip(episode, returns_of(episode), strict=True):
            squares.append(x @ x)
            w += 0.1 / np.mean(squares) * (g - w @ x) * x
    np.testing.assert_allclose(model.policy.value_net.weight.detach()[0], w, atol=1e-5)


@pytest.mark.parametrize("normalize", [False, "group"])
def test_leave_one_out_counts_zero_for_an_episode_that_has_ended(normalize):
    settings = dict(baseline="leave_one_out", n_episodes=2, normalize_advantage=normalize)
    model, book, start, rollouts = record(BaselineREINFORCE, "MlpPolicy", THREE_CHOICES, 2, **settings)
    for rollout in rollouts:
        episodes = counted(rollout, 2)
        table = np.array([[*returns_of(episode), *[0] * (5 - len(episode))] for episode in episodes])
        advantages = (table - (table.sum(axis=0) - table) / 3) / (table[:, 0].std() if normalize else 1)
        book.move(ALPHA * sum(advantages[i, t] * book.score(s) for i, e in enumerate(episodes) for t, s in enumerate(e)) / 4)
    assert_agrees(model, book, start)


@pytest.mark.parametrize(("policy", "n_envs"), [("LinearPolicy", 1), ("MlpPolicy", 3), (OverridingPolicy, 2)])
def test_all_actions(policy, n_envs):
    model, book, start, rollouts = record(AllActionsPolicyGradient, policy, THREE_CHOICES, n_envs, discount_gradient=True)
    for rollout in rollouts:
        change = 0
        for episode in counted(rollout):
            for t, (step, g) in enumerate(zip(episode, returns_of(episode), strict=True)):
                q = book.q_net(book.policy.mlp_extractor.forward_critic(th.tensor(step.observation)))
                change += ALPHA * GAMMA**t * book.gradient(q.detach() @ book.pi(step).distribution.probs[0])
                change += ALPHA_W * (g - q[step.action].item()) * book.gradient(q[step.action])
        book.move(change / n_envs)
    assert_agrees(model, book, start)
    th.testing.assert_close(model.q_net.weight, book.q_net.weight)


@cases
@pytest.mark.parametrize("lambdas", [(0.0, 0.0), (0.6, 0.9)])
@pytest.mark.parametrize("algorithm", [ActorCritic, AverageRewardActorCritic])
def test_online_actor_critic(algorithm, policy, action_space, n_envs, lambdas):
    continuing = algorithm is AverageRewardActorCritic
    settings = dict(reward_learning_rate=0.1) if continuing else dict(discount_gradient=True)
    settings |= dict(actor_lambda=lambdas[0], critic_lambda=lambdas[1])
    model, book, start, (rollout,) = record(algorithm, policy, action_space, n_envs, 60, **settings)
    gamma, average = 1.0 if continuing else GAMMA, 0.0
    z_theta, z_w, importance = [0] * n_envs, [0] * n_envs, [1.0] * n_envs
    for row in rollout:
        change, deltas = 0, []
        for env, step in enumerate(row):
            value = book.v(step.observation)
            deltas.append(step.reward - average + gamma * book.v_next(step) - value.item())
            z_w[env] = gamma * lambdas[1] * z_w[env] + book.gradient(value)
            z_theta[env] = gamma * lambdas[0] * z_theta[env] + importance[env] * book.score(step)
            change += deltas[-1] * (ALPHA_W * z_w[env] + ALPHA * z_theta[env]) / n_envs
            importance[env] *= gamma
            if step.terminated or step.truncated:
                z_theta[env], z_w[env], importance[env] = 0, 0, 1.0
        book.move(change)
        average += 0.1 * np.mean(deltas) * continuing
    assert_agrees(model, book, start)
    assert getattr(model, "average_reward", 0.0) == pytest.approx(average, abs=1e-5)


@cases
def test_n_step_actor_critic(policy, action_space, n_envs):
    n = 3
    model, book, start, (rollout,) = record(ActorCritic, policy, action_space, n_envs, 60, n_steps=n, discount_gradient=True)
    episodes = [[] for _ in range(n_envs)]
    for row in rollout:
        for episode, step in zip(episodes, row, strict=True):
            episode.append(step)
        for ahead in range(n, 0, -1):  # the step that is `ahead` rewards old; only a finished episode goes below n
            change = 0
            for episode, last in zip(episodes, row, strict=True):
                t = len(episode) - ahead
                if t >= 0 and (ahead == n or last.terminated or last.truncated):
                    value = book.v(episode[t].observation)
                    delta = returns_of(episode, book.v_next(last))[t] - value.item()
                    change += delta * (ALPHA_W * book.gradient(value) + ALPHA * GAMMA**t * book.score(episode[t])) / n_envs
            book.move(change)
        episodes = [[] if last.terminated or last.truncated else e for e, last in zip(episodes, row, strict=True)]
    assert_agrees(model, book, start)


@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy", SubclassedPolicy])
@pytest.mark.parametrize("action_space", [THREE_CHOICES, TWO_FORCES])
def test_the_natural_step_is_a_dense_fisher_solve(policy, action_space):
    kl, damping = 1e-4, 0.05
    settings = dict(natural_gradient=True, target_kl=kl, cg_damping=damping, cg_max_steps=100, gamma=GAMMA, n_episodes=10)
    policy_kwargs = {} if policy == "LinearPolicy" else dict(net_arch=[3])
    model = textbook(REINFORCE, policy, wander(2, action_space=action_space), None, policy_kwargs, **settings)
    randomise(model.policy)
    book, start, tape = Book(model), weights(model), Tape(1)
    model.learn(10**6, tape)
    episodes = counted(tape.rollouts[0], 10)
    steps = [step for episode in episodes for step in episode]
    gradient = sum(g * book.score(step) for e in episodes for step, g in zip(e, returns_of(e), strict=True)).double()
    fisher = 0
    for step in steps:
        distribution = book.pi(step).distribution
        if action_space is THREE_CHOICES:
            outcomes = list(enumerate(distribution.probs[0].tolist()))
        else:  # three Gauss-Hermite points a dimension integrate the squared score exactly
            nodes, shares = np.polynomial.hermite_e.hermegauss(3)
            mean, std = distribution.mean[0].detach().numpy(), distribution.stddev[0].detach().numpy()
            outcomes = [(mean + std * nodes[[i, j]], shares[i] * shares[j] / (2 * np.pi)) for i, j in np.ndindex(3, 3)]
        for action, probability in outcomes:
            score = book.score(step._replace(action=action)).double()
            fisher += probability * th.outer(score, score) / len(steps)
    direction = th.linalg.solve(fisher + damping * th.eye(len(fisher)), gradient)
    expected = direction * (2 * kl / (direction @ fisher @ direction)).sqrt()
    np.testing.assert_allclose(weights(model) - start, expected.detach(), rtol=5e-3, atol=5e-6)
    assert model.logger.name_to_value["train/approx_kl"] == pytest.approx(kl, rel=0.1)
