"""``whole_episodes=False``: a batch is exactly ``n_steps`` of each env, and episodes go on across the cut."""

import io
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_reinforce import REINFORCE, Baseline, BaselineREINFORCE, MonteCarloRolloutBuffer
from tests.helpers import THREE_CHOICES, VECTOR, MaskedWander, Tape, Wander, quick, randomise, textbook, wander, weights

CUT = dict(whole_episodes=False, n_steps=4, gamma=0.9, critic_learning_rate=0.0)


class Counter(gym.Env):
    """Shows t and pays it. Episodes last 7 steps, or for ever."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=7):
        self.length, self.n_resets = length, 0

    def reset(self, *, seed=None, options=None):
        self.t, self.n_resets = 0, self.n_resets + 1
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), float(self.t), self.t == self.length, False, {}


class Batches(BaseCallback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.seen.append(self.model.rollout_buffer.get())


def replayed(policy, steps):
    """v(S_t), v(S_t+1) and ln pi(A_t | S_t) for one env's steps, with an LSTM run over each episode from its start."""
    rows, seen = [], []
    for step in steps:
        seen.append(step.observation)
        past = th.tensor(np.array([*seen, step.successor]))
        memory = ((th.zeros(1, 1, 5),) * 2, th.zeros(len(past))) if hasattr(policy, "lstm_actor") else ()
        logits = policy.get_distribution(past, *memory)
        logits = (logits[0] if memory else logits).distribution.logits
        rows.append(th.stack([*policy.predict_values(past, *memory)[-2:, 0], logits[-2, step.action]]))
        seen = [] if step.terminated or step.truncated else seen
    return th.stack(rows)


def frozen_model(policy, env, **settings):
    policy_kwargs = dict(lstm_hidden_size=5) if "Lstm" in policy else {}
    model = textbook(BaselineREINFORCE, policy, env, 0.0, policy_kwargs, bootstrap_truncated=True, **CUT, **settings)
    randomise(model.policy, 0.3)
    return model


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("gae_lambda", [0.0, 0.8, 1.0])
def test_advantages_are_those_of_sb3s_buffer_in_every_batch(policy, gae_lambda):
    env = wander(3, Wander if policy == "MlpPolicy" else MaskedWander, end_chance=0.1, limit=9)
    model = frozen_model(policy, env, gae_lambda=gae_lambda).learn(72, [tape := Tape(), batches := Batches()])
    rows = [row for rollout in tape.rollouts for row in rollout]
    assert [len(rollout) for rollout in tape.rollouts] == [4] * 6 and any(step.truncated for row in rows for step in row)
    values = th.stack([replayed(model.policy, steps) for steps in zip(*rows, strict=True)], dim=1).detach()
    for index, batch in enumerate(batches.seen):
        buffer, done = RolloutBuffer(4, VECTOR, THREE_CHOICES, "cpu", gae_lambda, 0.9, n_envs=3), np.zeros(3)
        for t in range(4 * index, 4 * index + 4):
            observations, actions, rewards, _, terminated, truncated = map(np.array, zip(*rows[t], strict=True))
            rewards = rewards + 0.9 * values[t, :, 1].numpy() * truncated  # as SB3's collection loop does
            buffer.add(observations, actions, rewards, done, values[t, :, 0], th.zeros(3))
            done = terminated | truncated
        buffer.compute_returns_and_advantage(values[t, :, 1], done)
        np.testing.assert_allclose(batch.advantages, buffer.advantages.T.ravel(), atol=2e-5)


class Reader(Tape):
    def _on_step(self):
        self.read.append([self.locals["values"][:, 0], self.locals["log_probs"]])
        return super()._on_step()


def test_an_lstm_remembers_across_cuts_in_the_loss_and_for_callbacks():
    found = []

    class Watched(BaselineREINFORCE):
        def policy_loss(self, data):
            found.append(self.log_prob_and_entropy(data)[0].detach().reshape(2, 4).T)
            return super().policy_loss(data)

    model, tape = frozen_model("MlpLstmPolicy", wander(2, end_chance=0.05, limit=11)), Reader()
    model.__class__, tape.read = Watched, []
    model.learn(48, tape)
    rows = [row for rollout in tape.rollouts for row in rollout]
    expected = th.stack([replayed(model.policy, steps) for steps in zip(*rows, strict=True)], dim=1).detach()
    th.testing.assert_close(th.cat(found), expected[..., 2], atol=1e-5, rtol=0)
    th.testing.assert_close(th.stack([th.stack(pair, 1) for pair in tape.read]), expected[..., [0, 2]], atol=1e-5, rtol=0)


@pytest.mark.parametrize("hooked", [False, True])
def test_an_lstm_acts_as_if_there_were_no_cuts(hooked):
    actions = []
    for n_steps in (3, 30):
        model = frozen_model("MlpLstmPolicy", wander(2, action_space=spaces.Box(-99, 99, (1,)), end_chance=0, limit=13))
        model.n_steps, model.policy.log_std.data[:] = n_steps, -12
        if hooked:  # which rules out the shortcuts
            model.policy.register_forward_pre_hook(lambda *_: None)
        model.learn(60, tape := Tape())
        actions.append([step.action for rollout in tape.rollouts for row in rollout for step in row])
    np.testing.assert_allclose(*actions, atol=1e-3)
    assert np.std(actions[0]) > 0.05


ENVS = {
    "dummy": lambda: make_vec_env(Counter, 2),
    "normalized": lambda: VecNormalize(make_vec_env(Counter, 2), norm_obs=False),
    **{mode.name: lambda mode=mode: SyncVectorEnv([Counter] * 2, autoreset_mode=mode) for mode in AutoresetMode},
}


@pytest.mark.parametrize("n_steps", [1, 3, 16])
@pytest.mark.parametrize("kind", ENVS)
def test_every_step_is_learned_from_once_and_knows_its_t(kind, n_steps):
    model = quick(BaselineREINFORCE, env=ENVS[kind](), whole_episodes=False, n_steps=n_steps)
    model.learn(96, batches := Batches())
    for batch in batches.seen:
        np.testing.assert_array_equal(batch.timesteps, batch.observations[:, 0])
    played = np.concatenate([batch.timesteps[batch.per_step(batch.episode_envs) == 1] for batch in batches.seen])
    n_played = model.num_timesteps // 2 - 6 * (kind == "NEXT_STEP")  # there, each of the six resets takes a step
    np.testing.assert_array_equal(played, np.arange(n_played) % 7)
    assert [(episode["r"], episode["l"]) for episode in model.ep_info_buffer] == [(28, 7)] * 12
    assert kind == "NEXT_STEP" or model.logger.name_to_value["train/dropped_fraction"] == 0


def test_gamma_to_the_t_counts_from_the_episodes_start():
    settings = CUT | dict(discount_gradient=True, gamma=0.5)
    model = textbook(BaselineREINFORCE, "LinearPolicy", Counter(), 0.0, **settings).learn(4)
    model.learning_rate = 1.0
    model.learn(4, tape := Tape(), reset_num_timesteps=False)
    # t is 4, 5, 6 and then 0. The critic is 0, both actions are equally likely, and the feature is t.
    returns, signs = [5 + 6 / 2 + 7 / 4, 6 + 7 / 2, 7], [0.5 - row[0].action for row in tape.rollouts[0]]
    expected = sum(0.5**t * g * sign * t for t, g, sign in zip((4, 5, 6), returns, signs, strict=False)) / 4
    np.testing.assert_allclose(model.policy.action_net.weight.detach()[:, 0], [expected, -expected], rtol=1e-5)


def test_an_endless_task_is_never_reset_logs_its_reward_and_needs_no_more_memory():
    env = Counter(length=None)
    model = BaselineREINFORCE("LinearPolicy", env, whole_episodes=False, n_steps=1000, episode_step_limit=10).learn(12_000)
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        model.learn(6000, reset_num_timesteps=False, log_interval=None)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert env.n_resets == 1 and model.logger.name_to_value["rollout/step_rew_mean"] == 23_500.5
    assert sizes[1] - sizes[0] < 6000 * 8


@pytest.mark.parametrize("force_reset", [False, True])
def test_a_loaded_model_goes_on_from_the_cut_unless_the_env_is_reset(force_reset):
    model = quick(BaselineREINFORCE, "MlpLstmPolicy", make_vec_env(Counter, 2), whole_episodes=False, n_steps=3).learn(6)
    model.save(file := io.BytesIO())
    loaded = BaselineREINFORCE.load(file, model.env, force_reset=force_reset)
    batch = loaded.learn(6, reset_num_timesteps=False).rollout_buffer.get()
    assert batch.timesteps.tolist() == batch.observations[:, 0].tolist() == ([0, 1, 2] if force_reset else [3, 4, 5]) * 2
    assert (batch.memories is None) == force_reset


def test_ctrl_c_in_a_batch_loses_only_that_batch():
    def interrupt(_locals, _globals):
        if model.num_timesteps == 5:
            raise KeyboardInterrupt
        return True

    model = quick(BaselineREINFORCE, env=Counter(), whole_episodes=False, n_steps=3).learn(3)
    before = weights(model)
    with pytest.raises(KeyboardInterrupt):
        model.learn(9, interrupt, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), before)
    batch = model.learn(1, reset_num_timesteps=False).rollout_buffer.get()
    assert batch.timesteps.tolist() == batch.observations[:, 0].tolist() == [0, 1, 2]


class Level(Baseline):
    def predict(self, batch):
        return np.full(len(batch), 10.0)

    def tail_values(self, batch):
        return np.array([10.0 * (episode in batch.final_observations) for episode in range(len(batch.episode_lengths))])


class OwnBuffer(MonteCarloRolloutBuffer):
    pass


class OwnReturns(BaselineREINFORCE):
    def compute_returns(self, batch):
        return super().compute_returns(batch)


def is_cut(algorithm=BaselineREINFORCE, budget=None, **settings):
    model = quick(
        algorithm, env=Counter(), **({} if {"n_episodes", "group_size"} & settings.keys() else {"n_steps": 3}) | settings
    )
    return model.learn(**budget or dict(total_timesteps=1)).rollout_buffer.get().unfinished.any()


def test_lambda_returns_cut_by_default_unless_the_program_relies_on_whole_episodes():
    assert is_cut(gae_lambda=0.9) and is_cut(natural_gradient=True)
    assert not (is_cut() or is_cut(REINFORCE, natural_gradient=True) or is_cut(natural_gradient=True, gae_lambda=1.0))
    for reason in (
        dict(whole_episodes=True),
        dict(n_episodes=1),
        dict(reward_hook=lambda episode: episode.rewards),
        dict(budget=dict(total_episodes=1)),
        dict(baseline=Level()),
        dict(rollout_buffer_class=OwnBuffer),
        dict(algorithm=OwnReturns),
    ):
        assert not is_cut(gae_lambda=0.9, **reason), reason


def test_a_users_baseline_can_stand_in_at_the_cut():
    model = quick(BaselineREINFORCE, env=Counter(), baseline=Level(), whole_episodes=False, n_steps=2, gamma=0.5)
    assert model.learn(1).rollout_buffer.returns.tolist() == [1 + (2 + 10 / 2) / 2, 2 + 10 / 2]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(n_episodes=2), "n_episodes"),
        (dict(reward_hook=print), "reward_hook"),
        (dict(budget=dict(total_episodes=3)), "total_episodes"),
        (dict(baseline=1.0), "critic"),
        (dict(stepwise=True), "stepwise"),
    ],
)
def test_what_needs_whole_episodes_refuses_a_cut(settings, named):
    with pytest.raises(ValueError, match=named):
        is_cut(whole_episodes=False, **settings)


def test_the_error_for_an_endless_episode_names_the_cure():
    with pytest.raises(ValueError, match="whole_episodes=False"):
        BaselineREINFORCE("LinearPolicy", Counter(length=None), episode_step_limit=50).learn(1)


class Seasons(gym.Env):
    """64 steps of winter, in which the action makes no difference, and then summer for ever, in which more is better."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([-1]), {}

    def step(self, action):
        self.t += 1
        return (
            np.float32([(0.8 if self.t >= 64 else -0.8) + 0.2 * np.sin(self.t)]),
            float(action[0]) * (self.t > 64),
            False,
            False,
            {},
        )


def test_learning_in_summer_moves_winters_actions_less_for_remembering_its_states(monkeypatch):
    def changes(seed):
        model = quick(BaselineREINFORCE, env=Seasons(), natural_gradient=True, n_steps=64, gamma=0.0, seed=seed).learn(64)
        before = model.predict(seasons := np.float32([[-0.8], [0.8]]), deterministic=True)[0]
        return np.abs(model.learn(256, reset_num_timesteps=False).predict(seasons, deterministic=True)[0] - before).ravel()

    winter, summer = np.mean([changes(seed) for seed in range(8)], axis=0)
    monkeypatch.setattr("sb3_reinforce.estimators.earlier_states.EarlierStates.exchange", lambda *_: [])
    assert summer > 0.5 and winter < 0.6 * np.mean([changes(seed)[0] for seed in range(8)])


def test_the_strong_setting_widens_sigma_where_nothing_is_paid_but_only_so_far():
    class Unpaid(Seasons):
        def step(self, action):
            return np.float32([0]), 0.0, False, False, {}

    model = quick(BaselineREINFORCE, env=Unpaid(), natural_gradient=True).learn(16 * 40)
    assert model.policy.log_std.exp().item() == pytest.approx(1.5 * 0.6, rel=0.15)


@pytest.mark.parametrize(("tabular", "reward"), [(True, 96), (False, 51)])
def test_a_critic_of_discrete_states_starts_from_the_better_rewards(tabular, reward):
    env = gym.wrappers.TransformObservation(Counter(None), lambda _: 0, spaces.Discrete(1)) if tabular else Counter(None)
    model = quick(BaselineREINFORCE, env=env, gae_lambda=0.9, n_steps=101, gamma=0.5, critic_learning_rate=0.0).learn(1)
    assert model.policy.predict_values(th.zeros(1, 1)).item() == pytest.approx(reward / (1 - 0.5))  # rewards are 1 to 101


def test_a_calm_season_is_not_taken_for_a_change_of_units():
    class Calming(Seasons):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -1.0 - np.sin(self.t) if self.t <= 64 else -1e-3, *rest

    model = quick(BaselineREINFORCE, env=Calming(), whole_episodes=False, n_steps=64, gamma=0.9).learn(320)
    assert model.policy.predict_values(th.tensor([[-0.8]])).item() < -5  # -1 / (1 - gamma) at first


def test_one_freakishly_long_episode_does_not_hide_the_deadline_for_good():
    model = quick(BaselineREINFORCE, env=(env := Counter(12)), whole_episodes=False, n_steps=24).learn(24)
    env.length = 7
    assert model.learn(48).running_statistics.deadline.length == 7


def test_a_warming_room_in_many_envs_is_not_taken_for_a_clock():
    class Room(Counter):
        def step(self, action):
            self.t += 1
            return np.float32([20 * (1 - 0.8**self.t) + self.np_random.normal()]), 0.0, False, self.t == 96, {}

    model = BaselineREINFORCE("MlpPolicy", make_vec_env(Room, 128), whole_episodes=False, seed=0).learn(128 * 96)
    assert model.running_statistics.time_limits.clock is None


def test_a_subclass_may_name_its_own_attributes_as_other_classes_name_arguments():
    model = quick(REINFORCE)
    model.baseline, model.actor_lambda = np.zeros(3), "mine"
    assert model.learn(1).num_timesteps
