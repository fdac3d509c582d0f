import math
import random
import tracemalloc

import gymnasium as gym
import joblib
import numpy as np
import pytest
import torch as th
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, analysis
from tests.helpers import quick, randomise, textbook, wander, weights, whole_state

CLIFF, TAXI = (next(name for name in gym.registry if name.startswith(f"{kind}-v")) for kind in ("CliffWalking", "Taxi"))


def corridor(p, algorithm=REINFORCE, env="ShortCorridor-v0", **kwargs):
    return textbook(algorithm, "LinearPolicy", env, 0.0, dict(initial_weights=np.log([[1 - p], [p]])), gamma=1.0, **kwargs)


@given(st.floats(0.02, 0.98))
def test_the_corridors_value_and_gradient_are_those_of_j(p):
    model, j = corridor(p), (2 * p - 4) / (p * (1 - p))
    slope = (2 * p**2 - 8 * p + 4) / (p * (1 - p)) ** 2
    assert analysis.exact_score(model) == analysis.exact_values(model)[0] == pytest.approx(j, rel=1e-5)
    assert analysis.state_visitation(model).sum() == pytest.approx(-j, rel=1e-5)
    (gradient,) = analysis.exact_gradient(model).values()
    np.testing.assert_allclose(gradient[:, 0], slope * p * (1 - p) * np.array([-1, 1]), rtol=1e-4, atol=1e-4)


@given(st.floats(0.02, 0.98))
def test_the_continuing_corridors_rate_is_one_over_the_walks_length(p):
    rate = analysis.exact_average_reward(corridor(p), "ShortCorridorContinuing-v0")
    assert rate == pytest.approx(p * (1 - p) / (4 - 2 * p), rel=1e-4)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", CLIFF, TAXI])
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_the_exact_gradient_agrees_with_finite_differences(env_id, policy):
    model = REINFORCE(policy, env_id, gamma=0.9)
    randomise(model.policy, 0.2)
    gradient, named = analysis.exact_gradient(model), dict(model.policy.named_parameters())
    norm = np.sqrt(sum((part**2).sum() for part in gradient.values()))
    rng = np.random.default_rng(0)
    direction = {name: part / norm + rng.normal(size=part.shape) / part.size**0.5 for name, part in gradient.items()}
    scores = []
    for step in (2e-3, -4e-3):
        for name, part in direction.items():
            named[name].data += step * th.tensor(part)
        scores.append(analysis.exact_score(model))
    assert (scores[0] - scores[1]) / 4e-3 == pytest.approx(sum(np.vdot(gradient[n], direction[n]) for n in gradient), rel=5e-3)


def test_exact_values_agree_with_value_iteration():
    model = A2C("MlpPolicy", "FrozenLake-v1", gamma=0.9)
    randomise(model.policy, 0.2)
    pi, table = model.policy.get_distribution(th.arange(16)).distribution.probs.tolist(), gym.make("FrozenLake-v1").unwrapped.P
    v = np.zeros(16)
    for _ in range(150):
        v = [sum(pi[s][a] * p * (r + 0.9 * v[n] * (not end)) for a in range(4) for p, n, r, end in table[s][a]) for s in table]
    np.testing.assert_allclose(analysis.exact_values(model), v, atol=1e-6)


class Tenfold(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 10 * reward, *rest


class TenfoldVecEnv(DummyVecEnv):
    def step_wait(self):
        observations, rewards, *rest = super().step_wait()
        return observations, 10 * rewards, *rest


class CostlyLake(FrozenLakeEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 1, *rest


class Shifted(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(obs + 1, deterministic)


def plain_corridor():
    return gym.make("ShortCorridor-v0")


def masked_lake():
    return ActionMasker(gym.make("FrozenLake-v1"), lambda _: [False, True, True, False])


def shifted():
    randomise((model := REINFORCE(Shifted, "ShortCorridor-v0")).policy, 0.2)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: REINFORCE("MlpPolicy", "CartPole-v1"), "transition table"),
        (lambda: REINFORCE("MlpPolicy", gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), abs)), "TransformReward"),
        (lambda: corridor(0.5, env="ShortCorridorContinuing-v0"), "never end"),
        (lambda: corridor(0.5, env=Tenfold(plain_corridor())), "Tenfold"),
        (lambda: corridor(0.5, env=DummyVecEnv([plain_corridor, lambda: Tenfold(plain_corridor())])), "Tenfold"),
        (lambda: corridor(0.5, env=TenfoldVecEnv([plain_corridor])), "TenfoldVecEnv"),
        (lambda: corridor(0.5, reward_hook=lambda episode: 10 * episode.rewards), "reward_hook"),
        (lambda: REINFORCE("MaskableMlpPolicy", masked_lake()), "masked"),
        (lambda: REINFORCE("MlpPolicy", CostlyLake()), "CostlyLake"),
        (lambda: REINFORCE("MlpPolicy", DummyVecEnv([FrozenLakeEnv, lambda: FrozenLakeEnv(is_slippery=False)])), "different"),
        (shifted, "forward"),
    ],
)
def test_what_has_no_exact_value_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        analysis.exact_values(model())


def test_wrappers_that_only_watch_leave_the_exact_score():
    def make():
        return ActionMasker(gym.wrappers.RecordEpisodeStatistics(plain_corridor()), lambda _: [True, False])

    for env in (VecMonitor(DummyVecEnv([make] * 2)), make_vec_env(make, 2)):  # this policy ignores masks
        assert analysis.exact_score(corridor(0.5, env=env)) == pytest.approx(-12)


def test_the_report_claims_no_bias_against_the_wrong_rewards():
    for settings in (dict(env=Tenfold(plain_corridor())), dict(reward_hook=lambda episode: 10 * episode.rewards)):
        assert analysis.gradient_report(corridor(0.3, **settings), 2).exact is None


@pytest.mark.parametrize("steps_before", [0, 100])
def test_training_goes_on_as_if_there_had_been_no_report(steps_before):
    outcomes = []
    for report in (False, True):
        model = quick(REINFORCE, env="CartPole-v1")
        if steps_before:
            model.learn(steps_before)
        random.random(), np.random.random(), th.rand(1)
        if report:
            analysis.gradient_report(model, 2)
        outcomes.append((random.random(), np.random.random(), th.rand(1).item(), weights(model.learn(100))))
    np.testing.assert_equal(*outcomes)


def test_the_report_rewinds_no_generator_that_an_env_seeds_for_itself():
    model = quick(REINFORCE)  # Wander draws observations from its space's generator
    seen = []

    def note(names, _):
        seen.append(names["new_obs"].tobytes())
        return True

    analysis.gradient_report(model.learn(600, note), 2)
    model.learn(100, note)
    assert len(set(seen)) == len(seen)


def test_the_report_shows_what_a_baseline_buys_and_no_bias():
    plain, with_baseline = corridor(0.3), corridor(0.3, BaselineREINFORCE, critic_learning_rate=2e-3)
    before = whole_state(with_baseline)
    reports = [analysis.gradient_report(model, 2500, warmup_batches=300) for model in (plain, with_baseline)]
    assert all(report.bias < 3 * report.standard_error and report.cosine > 0.99 for report in reports)
    assert reports[1].variance < 0.6 * reports[0].variance
    assert "bias" in str(reports[0])
    np.testing.assert_equal(whole_state(with_baseline), before)


def test_the_report_does_not_call_a_positive_factor_bias():
    report = analysis.gradient_report(corridor(0.3, n_steps=32), 100)
    assert np.linalg.norm(report.mean - report.exact) > 10 * report.standard_error > 10 * report.bias


def test_the_report_gives_running_statistics_a_history_and_leaves_vec_normalize_alone():
    env = VecNormalize(wander(limit=1))
    assert analysis.gradient_report(REINFORCE("LinearPolicy", env, n_episodes=1, seed=0), 20).variance > 0
    assert env.training and env.obs_rms.count < 1


def test_the_report_finds_the_bias_of_batch_normalisation_and_works_without_a_table():
    report = analysis.gradient_report(corridor(0.3, normalize_advantage="batch"), 300)
    assert report.bias > 10 * report.standard_error
    model, twin = (textbook(REINFORCE, "LinearPolicy", wander(), 0.0) for _ in range(2))
    report = analysis.gradient_report(model, 20)
    samples = np.array([twin.estimate_gradient()["action_net.weight"].ravel() for _ in range(20)])
    np.testing.assert_allclose([report.mean, report.variances], [samples.mean(axis=0), samples.var(axis=0, ddof=1)], rtol=1e-4)
    assert report.bias is None
    with pytest.raises(TypeError, match="Monte-Carlo"):
        analysis.gradient_report(ActorCritic("MlpPolicy", "CartPole-v1"))


def make_model(seed):
    return REINFORCE("LinearPolicy", "sb3_reinforce:ShortCorridor-v0", n_steps=50, seed=seed)


def run_three(**kwargs):
    return [
        run.scores.tolist() for run in analysis.run_seeds(make_model, 3, 10**6, max_episodes=20, progress_bar=False, **kwargs)
    ]


def test_parallel_seeds_give_what_one_process_does():
    alone = run_three(n_jobs=1)
    assert alone[0] != alone[1] and set(map(len, alone)) == {20}
    assert run_three(n_jobs=2) == alone


def test_seeds_run_on_a_local_dask_cluster():
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster), joblib.parallel_config("dask"):
        remote = run_three()
    assert remote == run_three(n_jobs=1)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, A2C])
def test_recorders_see_the_episodes_that_the_model_counts(algorithm, tmp_path):
    recorders = [analysis.EpisodeRecorder(), analysis.EpisodeRecorder()]
    model = algorithm("MlpPolicy", wander(4), stats_window_size=1000).learn(200, recorders)
    for recorder in recorders:
        assert recorder.run.scores.tolist() == [episode["r"] for episode in model.ep_info_buffer]
        assert np.all(np.diff(recorder.run.steps) >= 0)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, A2C])
def test_a_recorder_resumes_after_ctrl_c_and_misses_only_the_runs_it_was_left_out_of(algorithm):
    class Interrupted(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps in (50, 100):
                raise KeyboardInterrupt
            return super().step(action)

    model, recorder = quick(algorithm, env=Interrupted(wander().envs[0]), stats_window_size=1000), analysis.EpisodeRecorder()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model.learn(1000, recorder, reset_num_timesteps=False)
    scores = [episode["r"] for episode in model.ep_info_buffer]
    model.learn(40, reset_num_timesteps=False)
    assert recorder.run.scores.tolist() == scores and 15 < len(scores) < len(model.ep_info_buffer)


def test_side_by_side_runs_are_each_the_books_loop(monkeypatch):
    played = []
    step = gym.make_vec("ShortCorridor-v0").step.__func__

    def recording_step(env, actions):
        result = step(env, actions)
        played.append((np.array(actions), result[1] != 0, result[2]))
        return result

    monkeypatch.setattr("sb3_reinforce.envs.ShortCorridorVectorEnv.step", recording_step)
    settings = dict(learning_rate=0.01, critic_learning_rate=0.1, initial_weights=[[0.3], [0.0]], seed=0)
    scores, final = analysis.run_side_by_side(BaselineREINFORCE, "ShortCorridor-v0", 4, 5, **settings)
    theta, w = np.tile([0.3, 0.0], (4, 1)), np.zeros(4)
    for episode in range(5):
        for run, length in enumerate((-scores[:, episode]).astype(int)):
            actions = [actions[run] for actions, real, _ in played if real[run]][:length]
            for t, action in enumerate(actions):
                delta = t - length - w[run]
                w[run] += 0.1 * delta
                theta[run] += 0.01 * delta * (np.eye(2)[action] - np.exp(theta[run]) / np.exp(theta[run]).sum())
        ended = np.logical_or.accumulate([arrived for *_, arrived in played]).all(axis=1)
        del played[: ended.argmax() + 1]
    np.testing.assert_allclose(final[:, :, 0], theta, atol=1e-4)


def test_plots_draw_the_numbers_and_keep_names_as_text(tmp_path):
    ax = analysis.plot_scores([0, 2, 4, 12], window=2, threshold=5, title="$1 or $2", path=tmp_path / "new" / "scores.png")
    assert [list(line.get_ydata()) for line in ax.lines] == [[0, 2, 4, 12], [0, 1, 3, 8], [5, 5]]
    name = r"_costs $\nonsense$"
    ax = analysis.plot_curves({name: np.array([[0.0, 2.0], [2.0, 6.0]])}, path=tmp_path / "curves.png")
    assert list(ax.lines[0].get_ydata()) == [1, 4] and ax.get_legend().get_texts()[0].get_text() == name
    assert all(path.stat().st_size for path in (tmp_path / "new" / "scores.png", tmp_path / "curves.png"))


def band(scores, **arguments):
    """The lower and upper edge of the band that is drawn, for each episode."""
    episodes, heights = analysis.plot_curves({"runs": scores}, **arguments).collections[0].get_paths()[0].vertices.T
    edges = [heights[episodes == episode] for episode in range(1, scores.shape[1] + 1)]
    return np.array([edge.min() for edge in edges]), np.array([edge.max() for edge in edges])


@pytest.mark.parametrize("confidence", [0.6, 0.95])
def test_the_band_of_runs_that_score_0_or_1_is_the_binomial_interval(confidence):
    # Resampling n runs of which k score 1 gives a mean of Binomial(n, k / n) / n. There are more points than go at once.
    n, successes = 100, np.arange(600) % 101
    lower, upper = band((np.arange(n)[:, None] < successes).astype(float), confidence=confidence)
    for k, low, high in zip(successes, lower, upper, strict=True):
        cumulative = np.cumsum([math.comb(n, i) * (k / n) ** i * (1 - k / n) ** (n - i) for i in range(n + 1)])
        expected = np.searchsorted(cumulative, [(1 - confidence) / 2, (1 + confidence) / 2]) / n
        np.testing.assert_allclose([low, high], expected, atol=1.01 / n)


def test_the_band_stays_below_the_best_score():
    # The normal approximation would reach 420 + 1.96 * 80.
    lower, upper = band(np.array([[500.0, 500.0]] * 4 + [[100.0, 500.0]]))
    assert list(upper) == [500, 500] and lower[0] < 420 and lower[1] == 500


def test_the_band_repeats_and_leaves_the_global_generator_alone():
    scores = np.random.default_rng(1).normal(size=(12, 5))
    np.random.seed(0)
    np.testing.assert_array_equal(band(scores), band(scores))
    assert np.random.random() == np.random.RandomState(0).random()


def test_the_band_of_many_long_runs_takes_little_more_memory_than_the_runs():
    # The scores take 12 MB. Every resampled mean at once would take 80 MB, and as much again to sort.
    scores = np.random.default_rng(0).normal(size=(300, 5000))
    analysis.plot_curves({"imports": scores[:2, :2]})
    tracemalloc.start()
    analysis.plot_curves({"runs": scores})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6


def test_a_reference_line_has_its_own_label_in_a_legend_that_covers_nothing():
    curves = analysis.plot_curves({"runs": np.eye(3)}, threshold=-3, threshold_label="optimum")
    scores = analysis.plot_scores([0, 1], threshold=-3, threshold_label="optimum")
    for ax in (curves, scores):
        ax.figure.draw_without_rendering()
        legend = ax.get_legend()
        assert legend.get_texts()[-1].get_text() == "optimum (-3)"
        assert legend.get_window_extent().y0 >= 0 and legend.get_window_extent().y1 < ax.xaxis.label.get_window_extent().y0


def test_a_run_is_solved_only_by_a_full_window():
    run = analysis.Run(np.array([9, 0, 0, 6, 6, 6.0]), np.arange(6), np.arange(6.0))
    assert (run.solved_at(4, window=3), run.solved_at(7, window=3)) == (4, None)


def test_the_first_of_many_envs_to_finish_do_not_solve_a_task():
    # A frozen policy scores -12, but one in eight of its episodes is the shortest possible, which scores -3.
    recorder = analysis.EpisodeRecorder(stop_at=-6)
    model = ActorCritic("LinearPolicy", gym.make_vec("ShortCorridor-v0", 1024), 0.0, seed=0).learn(150_000, recorder)
    run = recorder.run
    assert set(run.scores[:100]) == {-3} and run.solved_at(-6) is None and model.num_timesteps >= 150_000
    assert run.solved_at(-18) == run.n_early + 99
