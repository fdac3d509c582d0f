import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from tests.helpers import Actions, MaskedWander, Tape, episodes_of, quick, randomise, textbook, wander, weights, whole_state

MASKING = ["MaskableMlpPolicy", "MlpLstmPolicy"]


@pytest.mark.parametrize("policy", MASKING)
@pytest.mark.parametrize(("size", "n_legal"), [(2000, 3), (2000, 1), (2, 1)])
def test_no_illegal_action_is_taken_even_if_the_logits_crave_one(policy, size, n_legal):
    env = wander(2, MaskedWander, action_space=spaces.Discrete(size), n_legal=n_legal)  # it refuses illegal actions
    model = quick(BaselineREINFORCE, policy, env, ent_coef=0.01)
    model.policy.action_net.bias.data[::2] = 1e9
    before = model.policy.action_net.weight.clone()
    model.learn(200)
    assert np.isfinite(weights(model)).all()
    assert th.equal(model.policy.action_net.weight, before) == (n_legal == 1)  # a forced move teaches nothing
    for deterministic in (True, False):
        assert len(evaluate_policy(model, env, 5, deterministic=deterministic, return_episode_rewards=True)[0]) == 5


@pytest.mark.parametrize(
    ("algorithm", "policy"), [(REINFORCE, MASKING[0]), (REINFORCE, MASKING[1]), (ActorCritic, MASKING[0])]
)
def test_a_step_with_no_legal_action_is_an_error(algorithm, policy):
    model = quick(algorithm, policy, wander(env_class=MaskedWander, n_legal=0))
    before = weights(model)
    with pytest.raises(ValueError, match="no legal action"):
        model.learn(10)
    with pytest.raises(ValueError, match="no legal action"):
        model.predict(np.zeros(3), action_masks=[False] * 3)
    np.testing.assert_array_equal(weights(model), before)


def test_mask_mistakes_are_named():
    model = quick(REINFORCE, "MaskableMlpPolicy")
    with pytest.raises(ValueError, match=r"action_masks\(\) method"):
        model.learn(10)
    assert model.learn(10, use_masking=False).num_timesteps >= 10
    with pytest.raises(ValueError, match="needs 3 entries"):
        model.predict(np.zeros(3), action_masks=[True] * 4)
    with pytest.raises(ValueError, match="MaskableMlpPolicy"):
        quick(REINFORCE).predict(np.zeros(3), action_masks=[True] * 3)
    with pytest.raises(ValueError, match="MaskableMlpPolicy"):
        quick(REINFORCE).learn(10, use_masking=True)


def test_masks_work_in_subprocesses_with_the_maskable_eval_callback():
    env = make_vec_env(MaskedWander, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=dict(start_method="fork"))
    evaluation = MaskableEvalCallback(wander(env_class=MaskedWander), eval_freq=10, verbose=0)
    quick(REINFORCE, "MaskableMlpPolicy", env).learn(60, evaluation)
    env.close()
    assert np.isfinite(evaluation.best_mean_reward)


def test_recurrent_predict_carries_and_resets_state_as_sb3_contrib_does():
    model = quick(REINFORCE, "MlpLstmPolicy", wander(3), policy_kwargs=dict(lstm_hidden_size=5, n_lstm_layers=2))
    randomise(model.policy)
    rng, ours, theirs = np.random.default_rng(0), None, None
    for _ in range(10):
        observations, starts = rng.normal(size=(3, 3)).astype(np.float32), rng.random(3) < 0.3
        action, ours = model.predict(observations, ours, starts, deterministic=True)
        expected, theirs = model.policy.predict(observations, theirs, starts, deterministic=True)
        np.testing.assert_array_equal(action, expected)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "critic",
    [{}, dict(enable_critic_lstm=False), dict(enable_critic_lstm=False, shared_lstm=True)],
    ids=["own", "none", "shared"],
)
def test_a_recurrent_critic_bootstraps_from_the_whole_episode(critic):
    model = textbook(BaselineREINFORCE, "MlpLstmPolicy", wander(2, end_chance=0), 0.0, critic, critic_learning_rate=0.0)
    randomise(model.policy, 0.1)
    tape = Tape()
    batch = model.learn(1, tape).rollout_buffer.get()
    for env in range(2):
        (episode,) = episodes_of(tape.rollouts[0], env)
        seen = th.tensor(np.array([*(step.observation for step in episode), episode[-1].successor]))
        zeros = th.zeros(model.policy.lstm_hidden_state_shape)
        value = model.policy.predict_values(seen, (zeros, zeros), th.zeros(len(seen)))[-1].item()
        assert batch.returns[batch.episode(env)][-1] == pytest.approx(episode[-1].reward + 0.99 * value, abs=1e-5)


def test_evaluating_in_mid_episode_does_not_disturb_learning():
    class Peeking(Actions):
        def _on_step(self):
            self.model.predict(np.ones(3, np.float32))
            return super()._on_step()

    plain, peeked = (quick(REINFORCE, "MlpLstmPolicy").learn(40, callback()) for callback in (Actions, Peeking))
    np.testing.assert_equal(whole_state(plain), whole_state(peeked))
