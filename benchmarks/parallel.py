"""What more envs, more threads and more ranks do to the time that a run takes. It needs two idle cores."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch.distributed as dist
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import THREAD_VARIABLES, cost_of_solving, print_header, print_row
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder, Run

CARTPOLES = {
    "1": partial(make_vec_env, "CartPole-v1"),
    "8, `make_vec_env`": partial(make_vec_env, "CartPole-v1", 8),
    "64, `make_vec_env`": partial(make_vec_env, "CartPole-v1", 64),
    "256, `gym.make_vec`": partial(gym.make_vec, "CartPole-v1", 256),
}
#: The class, its env, its arguments and its steps.
THREAD_RUNS = {
    "One CartPole": (BaselineREINFORCE, CARTPOLES["1"], {}, 60_000),
    "256 CartPoles": (BaselineREINFORCE, CARTPOLES["256, `gym.make_vec`"], {}, 1_000_000),
    "Pendulum, natural gradient": (BaselineREINFORCE, lambda: "Pendulum-v1", dict(natural_gradient=True), 45_000),
    "`ActorCritic`, 64 CartPoles": (ActorCritic, CARTPOLES["64, `make_vec_env`"], {}, 100_000),
}


def envs(seeds):
    print_header("Class", "CartPoles", "Solved", "Median steps", "Median seconds", "Over one env's")
    for algorithm in (REINFORCE, BaselineREINFORCE):
        one_env = None
        for name, make_env in CARTPOLES.items():
            costs = []
            for seed in seeds:
                algorithm("MlpPolicy", make_env(), seed=seed, device="cpu").learn(10**7, recorder := EpisodeRecorder(475))
                costs.append(cost_of_solving(recorder.run, 475)[1:])
            (steps, seconds), solved = np.median(costs, axis=0), f"{np.isfinite(costs)[:, 0].sum()} of {len(seeds)}"
            one_env = one_env or seconds
            print_row(algorithm.__name__, name, solved, f"{steps:,.0f}", f"{seconds:.2f}", f"{seconds / one_env:.2f}")


def timed_runs():
    """What ``threads`` starts. It makes each run that is named on its input, and prints the seconds."""
    for name in sys.stdin:
        algorithm, make_env, settings, steps = THREAD_RUNS[name.strip()]
        model = algorithm("MlpPolicy", make_env(), seed=0, device="cpu", **settings).learn(1)
        began = time.perf_counter()
        model.learn(steps)
        print(time.perf_counter() - began, flush=True)


def threads(_):
    def start(environment):
        # The libraries size their pools when they are imported, which must be before this package sets the variables.
        script = f"import torch; torch.get_num_threads(); import {__spec__.name} as module; module.timed_runs()"
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        return subprocess.Popen([sys.executable, "-c", script], **pipes)

    def seconds(name, processes):
        for process in processes:
            print(name, file=process.stdin, flush=True)
        return np.mean([float(process.stdout.readline()) for process in processes])

    unset = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    with start(unset) as first, start(unset) as second, start(os.environ) as third, start(os.environ) as fourth:
        print_header("Default threads' time over one thread's", "Alone", "Two runs at once")
        for name in THREAD_RUNS:
            pairs = [([first], [third]), ([first, second], [third, fourth])]
            ratios = [[seconds(name, default) / seconds(name, limited) for _ in range(3)] for default, limited in pairs]
            print_row(name, *(f"{ratio:.2f}" for ratio in np.median(ratios, axis=1)))


def one_rank(seeds):
    """What torchrun starts. The score is that of the last 100 episodes over all ranks."""
    dist.init_process_group("gloo")
    for seed in seeds:
        model = BaselineREINFORCE("MlpPolicy", "Acrobot-v1", seed=seed, device="cpu").learn(100_000, one := EpisodeRecorder())
        runs = [None] * dist.get_world_size()
        dist.all_gather_object(runs, [one.run.scores, one.run.steps, one.run.seconds])
        episodes = np.hstack(runs)
        if dist.get_rank() == 0:
            cost = cost_of_solving(Run(*episodes[:, episodes[2].argsort()]), -100)[1:]
            print(*cost, model.num_timesteps / episodes[2].max())
    dist.destroy_process_group()


def ranks(seeds):
    print_header("Ranks", "Reached -100", "Median steps", "Median seconds", "Times sooner", "Steps per second")
    one_rank_seconds = None
    for count in (1, 2):
        launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={count}"]
        command = [sys.executable, *launch, "-m", __spec__.name, "rank", "--seeds", str(len(seeds))]
        output = subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True)
        results = np.loadtxt(output.splitlines(), ndmin=2)
        (steps, seconds, rate), solved = np.median(results, axis=0), f"{np.isfinite(results[:, 0]).sum()} of {len(seeds)}"
        one_rank_seconds = one_rank_seconds or seconds
        print_row(count, solved, f"{steps:,.0f}", f"{seconds:.2f}", f"{one_rank_seconds / seconds:.2f}", f"{rate:,.0f}")


def main():
    parts = {"envs": envs, "threads": threads, "ranks": ranks, "rank": one_rank}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    parts[args.part](range(args.seeds))


if __name__ == "__main__":
    main()
