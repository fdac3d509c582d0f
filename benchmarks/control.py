"""``natural_gradient=True`` on the 18 proprioceptive tasks of DeepMind Control that the DreamerV3 paper reports."""

import envpool
from gymnasium.vector import VectorWrapper

#: The defaults were tuned on the first of these.
HALVES = {
    "tuned on": [
        *("AcrobotSwingup", "CartpoleBalanceSparse", "CartpoleSwingup", "CheetahRun", "FingerSpin"),
        *("FingerTurnEasy", "HopperStand", "PendulumSwingup", "ReacherHard"),
    ],
    "unseen": [
        *("BallInCupCatch", "CartpoleBalance", "CartpoleSwingupSparse", "FingerTurnHard", "HopperHop"),
        *("ReacherEasy", "WalkerRun", "WalkerStand", "WalkerWalk"),
    ],
}
EPISODE_STEPS, EVALUATION_EPISODES = 500, 10


class HoldActions(VectorWrapper):
    """Each action lasts for two frames, as in that paper. All episodes have the same even number of frames."""

    resetting = False

    def reset(self, **kwargs):
        self.resetting = False
        return self.env.reset()

    def step(self, actions):
        result = self.env.step(actions)
        if not self.resetting:
            observations, rewards, *rest = self.env.step(actions)
            result = observations, result[1] + rewards, *rest
        self.resetting = result[3].any()
        return result


def make_env(task, n_envs, seed):
    return HoldActions(envpool.make_gymnasium(f"{task}-v1", num_envs=n_envs, seed=1000 * seed, num_threads=1))


def score_of(model, task):
    """The deterministic policy's mean."""
    env, total = make_env(task, EVALUATION_EPISODES, seed=10**5), 0.0
    observations, _ = env.reset()
    for _ in range(EPISODE_STEPS):
        observations, rewards, *_ = env.step(model.predict(observations, deterministic=True)[0])
        total += rewards.mean()
    return total


def trial(make_model, task, n_envs, steps, seed):
    return score_of(make_model(make_env(task, n_envs, seed)).learn(steps), task)
