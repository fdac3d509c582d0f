"""What each rank of test_distributed.py runs. It writes what it saw to a file of its own."""

import os
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch.distributed as dist
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecNormalize

from sb3_reinforce import REINFORCE, ActorCritic, AllActionsPolicyGradient, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.ranks import FEW_VALUES, Ranks
from sb3_reinforce.threads import polling_threads
from tests.helpers import Tape, quick, textbook, wander, weights, whole_state
from tests.test_ecosystem import Regularised

NORMALIZED = dict(features_extractor_class=ObservationNormalizer)
VARIANTS = {
    "reinforce": (REINFORCE, dict(policy_kwargs=NORMALIZED)),
    "unseeded": (BaselineREINFORCE, dict(seed=None, critic_learning_rate="auto", normalize_advantage="batch")),
    "natural": (BaselineREINFORCE, dict(natural_gradient=True, policy_kwargs=NORMALIZED)),
    "lambda": (BaselineREINFORCE, dict(gae_lambda=0.9, n_steps=60)),
    "groups": (BaselineREINFORCE, dict(baseline="leave_one_out", group_size=2)),
    "all_actions": (AllActionsPolicyGradient, dict(policy_kwargs=dict(features_extractor_class=Regularised))),
}


def message_of(function):
    try:
        function()
    except (RuntimeError, ValueError) as error:
        return str(error)


def schedulers():
    return {os.sched_getscheduler(thread) for thread in polling_threads()}


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, seen = dist.get_rank(), {}
    for name, (algorithm, settings) in VARIANTS.items():
        model, tape = quick(algorithm, env=wander(2), **settings), Tape()
        model.learn(300, tape)
        own_steps = sum(model.env.get_attr("total_steps"))
        seen[name] = whole_state(model), model.num_timesteps, own_steps, tape.rollouts[0][0][0].observation

    model, tape = textbook(REINFORCE, "LinearPolicy", wander(), 0.1, gamma=1.0), Tape()
    seen["sgd"] = model.learn(1, tape).policy.action_net.weight.detach().numpy(), tape.rollouts[0]

    own = folder / f"rank{rank}"
    quick(REINFORCE, tensorboard_log=str(own)).learn(100, CheckpointCallback(20, str(own)))

    model = quick(REINFORCE)
    model.learn(10**9, lambda *_: rank == 0 or model.num_timesteps < 100)
    seen["stop"] = model.num_timesteps, weights(model)

    hook = dict(reward_hook=lambda episode: episode.rewards * (np.nan if rank else 1))
    seen["error"] = message_of(lambda: quick(REINFORCE, **hook).learn(100))
    seen["refused"] = [message_of(lambda: quick(ActorCritic)), message_of(lambda: quick(REINFORCE, stepwise=True))]

    model = quick(REINFORCE)
    model.num_timesteps = 0 if rank else 5000  # as when only rank 0 has loaded a checkpoint
    seen["resumed"] = model.learn(100, reset_num_timesteps=False).num_timesteps
    seen["vec_normalize"] = message_of(lambda: quick(REINFORCE, env=VecNormalize(wander())).learn(1))
    seen["unequal"] = message_of(lambda: quick(REINFORCE, env=wander(1 + rank)).learn(1))
    seen["episodes"] = len(quick(REINFORCE, env=wander(2), n_episodes=2).learn(total_episodes=18).ep_info_buffer)
    seen["n_steps"] = [REINFORCE("MlpPolicy", wander(2), natural_gradient=flag).n_steps for flag in (False, True)]
    seen["schedulers"] = [schedulers()]
    quick(REINFORCE).learn(1, lambda *_: seen["schedulers"].append(schedulers()))
    seen["schedulers"].append(schedulers())
    seen["sums"] = [Ranks().sum(np.arange(size) * (rank + 1.0)) for size in (3, FEW_VALUES)]

    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    model = quick(REINFORCE)
    seen["death"] = message_of(lambda: model.learn(10**9, lambda *_: rank == 0 or model.num_timesteps < 100 or os._exit(0)))
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
