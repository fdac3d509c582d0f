"""Gymnasium's vector envs and EnvPool: no reset step enters an episode or a trace."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecCheckNan, VecMonitor

from sb3_reinforce import REINFORCE, ActorCritic, AverageRewardActorCritic, BaselineREINFORCE
from tests.helpers import ALL, IMAGE, VECTOR, MaskedWander, Tape, Wander, quick, randomise, textbook, wander, weights
from tests.test_update_rules import Book


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_same_step_resets_learn_exactly_as_a_vec_env_does(algorithm, mode):
    # Under a wrapper, the waiting envs of a DummyVecEnv are stepped too.
    envs = SyncVectorEnv([Wander] * 3, autoreset_mode=mode), VecCheckNan(wander(3))
    ours, stock = (quick(algorithm, env=env).learn(90) for env in envs)
    np.testing.assert_array_equal(weights(ours), weights(stock))
    np.testing.assert_allclose(*([(e["r"], e["l"]) for e in model.ep_info_buffer] for model in (ours, stock)), atol=1e-5)


class Clock(gym.Env):
    """Observes its own t, and pays t + 1 for the step from it."""

    observation_space = spaces.Box(0, 9, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), self.t, self.np_random.random() < 0.3, self.t == 4, {"t": self.t}


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_episodes_hold_no_reset_step(n_envs, mode):
    model = quick(BaselineREINFORCE, env=SyncVectorEnv([Clock] * n_envs, copy=False, autoreset_mode=mode), n_steps=12)
    for _ in range(4):
        batch = model.learn(1, reset_num_timesteps=False).rollout_buffer.get()
        np.testing.assert_array_equal(batch.observations[:, 0], batch.timesteps)
        np.testing.assert_array_equal(batch.rewards, batch.timesteps + 1)
        assert all(final == 4 for final in batch.final_observations.values())
        assert all(12 <= made < 16 for made in np.bincount(batch.episode_envs, batch.episode_lengths))
    assert all(episode["r"] == sum(range(episode["l"] + 1)) for episode in model.ep_info_buffer)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_traces_hold_no_reset_step(n_envs):
    settings = dict(actor_lambda=0.5, critic_lambda=0.5, gamma=0.9, critic_learning_rate=0.05, discount_gradient=True)
    model = textbook(ActorCritic, "LinearPolicy", SyncVectorEnv([Wander] * n_envs), 0.05, **settings)
    randomise(model.policy)
    book, traces, times = Book(model), [0] * n_envs, [0] * n_envs
    model.learn(90, tape := Tape())
    for row in tape.rollouts[0]:
        change = 0
        for env, step in enumerate(row):
            if times[env] >= 0:
                value = book.v(step.observation)
                traces[env] = 0.45 * traces[env] + book.gradient(value) + 0.9 ** times[env] * book.score(step)
                change += 0.05 * (step.reward + 0.9 * book.v_next(step) - value.item()) * traces[env] / n_envs
            times[env] += 1
            if step.terminated or step.truncated:
                traces[env], times[env] = 0, -1
        book.move(change)
    np.testing.assert_allclose(weights(model), weights(book), atol=1e-5)


@pytest.mark.parametrize(("algorithm", "settings"), [(ActorCritic, dict(n_steps=3)), (AverageRewardActorCritic, {})])
def test_one_update_is_made_for_each_real_step(algorithm, settings):
    model = quick(algorithm, env=SyncVectorEnv([lambda: Wander(end_chance=0)]), **settings).learn(60)
    assert model._n_updates == 50


def test_an_lstm_starts_afresh_after_the_reset_step():
    starts = []
    model = quick(REINFORCE, "MlpLstmPolicy", SyncVectorEnv([Clock] * 2))
    model.learn(40, lambda *_: starts.append((model._last_obs[:, 0] == 0, model._last_episode_starts)) or True)
    assert all(flagged[first].all() for first, flagged in starts)


@pytest.mark.parametrize(
    ("policy", "make", "settings"),
    [
        ("MaskableMlpPolicy", MaskedWander, dict(baseline="leave_one_out", group_size=2)),
        ("MlpLstmPolicy", Wander, {}),
        ("CnnPolicy", lambda: Wander(IMAGE), {}),
        ("MultiInputPolicy", lambda: Wander(spaces.Dict(image=IMAGE, vector=VECTOR)), {}),
    ],
)
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_worker_processes_learn_as_one_process_does(policy, make, settings, mode):
    envs = SyncVectorEnv([make] * 2, autoreset_mode=mode), AsyncVectorEnv([make] * 2, context="fork", autoreset_mode=mode)
    here, there = (quick(BaselineREINFORCE, policy, env, **settings).learn(40) for env in envs)
    there.env.close()
    np.testing.assert_array_equal(weights(here), weights(there))


def test_gymnasiums_vector_wrappers_apply_and_sb3s_are_refused():
    wrappers = gym.wrappers.vector
    env = wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 3)))
    model = quick(REINFORCE, env=env).learn(100)
    assert set(model.rollout_buffer.rewards) != {1.0} and {e["r"] / e["l"] for e in model.ep_info_buffer} == {1.0}
    listed, keyed = (quick(REINFORCE, env=wrap(SyncVectorEnv([Clock] * 2))) for wrap in (wrappers.DictInfoToList, lambda x: x))
    np.testing.assert_array_equal(weights(listed.learn(40)), weights(keyed.learn(40)))
    with pytest.raises(ValueError, match="SB3's wrappers"):
        quick(REINFORCE, env=VecCheckNan(gym.make_vec("CartPole-v1", 3)))


def envpool_cartpoles(**kwargs):
    return pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=8, **kwargs)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("make", [lambda: gym.make_vec("CartPole-v1", 8), envpool_cartpoles], ids=["gymnasium", "envpool"])
def test_native_cartpoles_are_learned_saved_and_evaluated(make, tmp_path):
    model = REINFORCE("MlpPolicy", make(), seed=0).learn(80_000)
    assert set(model.rollout_buffer.rewards) == {1.0}  # a reset step pays 0
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    model.save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", make())
    assert evaluate_policy(loaded, loaded.get_env(), 8)[0] > 150


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_what_envpool_cannot_do_is_refused():
    with pytest.raises(ValueError, match="cannot be reseeded"):
        BaselineREINFORCE("MlpPolicy", envpool_cartpoles(), baseline="greedy")
    with pytest.raises(ValueError, match="asynchronous"):
        REINFORCE("MlpPolicy", envpool_cartpoles(batch_size=4))


def test_workers_without_shared_memory_hold_no_reset_step_even_for_a_second_model():
    env = AsyncVectorEnv([Clock] * 3, context="fork", shared_memory=False)
    for _ in range(2):
        model = quick(REINFORCE, env=env, n_steps=6)
        for _ in range(3):
            batch = model.learn(1, reset_num_timesteps=False).rollout_buffer.get()
            np.testing.assert_array_equal(batch.rewards, batch.timesteps + 1)
    env.close()


def test_workers_without_shared_memory_share_starts_as_one_process_does():
    envs = SyncVectorEnv([Wander] * 2), AsyncVectorEnv([Wander] * 2, context="fork", shared_memory=False)
    here, there = (quick(BaselineREINFORCE, env=env, baseline="leave_one_out", group_size=2).learn(40) for env in envs)
    there.env.close()
    np.testing.assert_array_equal(weights(here), weights(there))


class Clocks(gym.vector.VectorEnv):
    """Two clocks that run out after 2 and 3 steps, and start again in that same step."""

    num_envs, single_observation_space, single_action_space = 2, Clock.observation_space, Clock.action_space

    def __init__(self, convert=np.array, declared=True):
        self.convert, self.metadata = convert, {"autoreset_mode": AutoresetMode.SAME_STEP} if declared else {}

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(2, np.float32)
        return self.convert(self.t[:, None]), {}

    def step(self, actions):
        assert type(actions) is type(self.convert(self.t))
        t = self.t + 1
        over = t == [2, 3]
        self.t = t * ~over
        infos = {7: self.convert(t), "for_all": np.arange(5), "final_obs": self.convert(t[:, None])}
        return *map(self.convert, (self.t[:, None], t, np.zeros(2, bool), over)), infos


def test_a_vector_env_must_declare_when_it_resets():
    with pytest.raises(ValueError, match=r"Clocks does not say .*autoreset_mode.*SAME_STEP"):
        quick(REINFORCE, env=Clocks(declared=False))


@pytest.mark.parametrize(
    "convert", [np.array, lambda x: th.tensor(x, requires_grad=x.dtype == np.float32)], ids=["numpy", "torch"]
)
def test_a_native_vector_env_may_deal_in_tensors_and_any_info(convert):
    seen = []
    model = quick(BaselineREINFORCE, env=Clocks(convert), n_steps=6)
    batch = model.learn(1, lambda names, _: seen.append(names["infos"][1]) or True).rollout_buffer.get()
    np.testing.assert_array_equal(batch.rewards, batch.timesteps + 1)
    assert sorted(final.item() for final in batch.final_observations.values()) == [2, 2, 2, 3, 3]
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(3, 2), (6, 3)}
    assert [info[7] for info in seen] == [1, 2, 3] * 2 and seen[0]["for_all"].tolist() == [0, 1, 2, 3, 4]


def test_the_next_episodes_start_never_stands_in_for_a_missing_final_observation():
    class Silent(Clocks):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    assert not quick(BaselineREINFORCE, env=Silent()).learn(1).rollout_buffer.get().final_observations


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_record_episode_statistics_gives_the_true_scores_in_every_mode(mode):
    recorded = gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Clock] * 3, autoreset_mode=mode))
    models = [quick(REINFORCE, env=env).learn(90) for env in (recorded, SyncVectorEnv([Clock] * 3, autoreset_mode=mode))]
    logged, true = ([(episode["r"], episode["l"]) for episode in model.ep_info_buffer] for model in models)
    assert logged == true and set(logged) == {(1, 1), (3, 2), (6, 3), (10, 4)}


@pytest.mark.parametrize("monitor", [Monitor, gym.wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_monitor_inside_each_env_decides_what_an_episode_is(monitor, mode):
    class Lives(gym.Wrapper):
        """A life lasts two steps, and a game three lives."""

        t = 0

        def reset(self, **kwargs):
            return (self.observation_space.sample(), {}) if self.t % 6 else super().reset(**kwargs)

        def step(self, action):
            self.t += 1
            observation, reward, _, truncated, info = super().step(action)
            return observation, reward, self.t % 2 == 0, truncated, info

    env = SyncVectorEnv([lambda: Lives(monitor(Wander(end_chance=0, limit=6)))] * 2, autoreset_mode=mode)
    assert {episode["l"] for episode in quick(REINFORCE, env=env).learn(60).ep_info_buffer} == {6}


def test_atari_logs_games_and_refuses_an_asynchronous_batch():
    gym.register_envs(pytest.importorskip("ale_py"))
    env = SyncVectorEnv([lambda: AtariWrapper(Monitor(gym.make("BreakoutNoFrameskip-v4")), screen_size=36)])
    model = quick(REINFORCE, "CnnPolicy", env, n_episodes=5).learn(1)  # five lives are one game
    assert [episode["l"] for episode in model.ep_info_buffer] == env.envs[0].get_wrapper_attr("episode_lengths")[:1]
    with pytest.raises(ValueError, match=r"asynchronous.*batch_size"):
        REINFORCE("CnnPolicy", gym.make_vec("ALE/Breakout-v5", 2, batch_size=1))


class Preset(Clock):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start = (options or {}).get("start", 0)
        return np.full(1, start, np.float32), {"start": start}


def test_each_env_gets_its_own_options():
    env = quick(REINFORCE, env=SyncVectorEnv([Preset] * 3)).get_env()
    for options, starts in [([{"start": 5}, {}, {"start": 7}], [5, 0, 7]), ({"start": 2}, [2, 2, 2]), (None, [0, 0, 0])]:
        env.set_options(options)
        assert env.reset()[:, 0].tolist() == [info["start"] for info in env.reset_infos] == starts
    native = quick(REINFORCE, env=Clocks()).get_env()
    native.set_options([{}, {"start": 1}])
    with pytest.raises(ValueError, match="same options"):
        native.reset()


def two_players():
    supersuit, pettingzoo = pytest.importorskip("supersuit"), pytest.importorskip("pettingzoo")

    class Pair(pettingzoo.ParallelEnv):
        """Each agent sees noise for three steps, and is paid its action."""

        def __init__(self):
            self.metadata, self.render_mode, self.possible_agents = {}, None, ["a", "b"]
            self.rng = np.random.default_rng()

        def observation_space(self, agent):
            return VECTOR

        def action_space(self, agent):
            return Clock.action_space

        def observe(self):
            return {agent: self.rng.random(3, np.float32) for agent in self.agents}

        def reset(self, seed=None, options=None):
            self.rng = self.rng if seed is None else np.random.default_rng(seed)
            self.agents, self.t = list(self.possible_agents), 0
            return self.observe(), {"a": {}, "b": {}}

        def step(self, actions):
            self.t += 1
            ended, never = (dict.fromkeys(actions, value) for value in (self.t == 3, False))
            return self.observe(), actions, ended, never, {"a": {}, "b": {}}

    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(Pair()), 2, base_class="stable_baselines3")


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
def test_supersuits_vec_env_is_learned():
    model = REINFORCE("MlpPolicy", VecMonitor(two_players()), 0.02, n_steps=12, seed=0).learn(1500)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 2.5  # chance gives 1.5


@pytest.mark.parametrize(("algorithm", "policy"), [(REINFORCE, "MlpLstmPolicy"), (ActorCritic, "MlpPolicy")])
def test_supersuits_vec_env_takes_a_seed(algorithm, policy):
    np.testing.assert_array_equal(*(weights(quick(algorithm, policy, two_players()).learn(40)) for _ in range(2)))
