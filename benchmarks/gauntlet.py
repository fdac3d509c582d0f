"""The defaults on messy inputs, in raw units and under strain. Run it after any change of a default.

A cell gives the median over the seeds, the worst in brackets, and how many met the bar. It holds if nine in ten did.
Where steps are counted, it gives their median over that of the plain task, and holds if that is within the bar.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from stable_baselines3.common.monitor import Monitor

from benchmarks import hard_cases as hard
from benchmarks import print_header, print_row, trials
from benchmarks.hard_cases import Aim, Invest, Shop, Sign
from benchmarks.tasks import Dial, Inventory, Market, Rescaled, Shock, Spot, Thermostat
from benchmarks.trials import cartpole, final_score, steps_to
from sb3_reinforce import REINFORCE, ActorCritic, AverageRewardActorCritic, BaselineREINFORCE

#: By the letter that a case names it with.
LEARNERS = {
    "R": ("`REINFORCE`", REINFORCE),
    "B": ("`BaselineREINFORCE`", BaselineREINFORCE),
    "N": ("The same, natural", partial(BaselineREINFORCE, natural_gradient=True)),
    "A": ("`ActorCritic`", ActorCritic),
    "V": ("`AverageRewardActorCritic`", AverageRewardActorCritic),
}


class Case(NamedTuple):
    name: str
    trial: Callable
    bar: float | None
    learners: str = "RBNA"
    #: The case whose steps this one's are divided by.
    plain: str | None = None


def in_other_units(name, score, make_env, make_rescaled):
    yield Case(plain := f"{name}: steps to {score}", steps_to(score, make_env), None, "RBA")
    yield Case(f"{name} in other observations and bounds", steps_to(score, make_rescaled), 1.1, "RBA", plain)
    for factor in (1e-6, 1e6):
        trial = steps_to(score, lambda factor=factor: Rescaled(make_env(), reward_scale=factor))
        yield Case(f"{name} with rewards x {factor:.0e}", trial, 1.1, "RBA", plain)


def shocked(name, change):
    return Case(name, steps_to(475, lambda: Shock(cartpole(), change)), 1.3, "RBA", "CartPole: steps to 475")


CASES = [
    Case("`Sign`", final_score(Sign, 30_000), 48),
    Case("`Sign`, learned with gaps", final_score(partial(Sign, hard.with_gaps), 30_000, Sign), 48),
    Case("`Sign`, heavy-tailed", final_score(partial(Sign, hard.heavy_tailed), 30_000), 48),
    Case(
        "`Sign`, learned with round-off and played with a nudge",
        final_score(partial(Sign, hard.with_round_off, 10), 30_000, partial(Sign, hard.with_a_nudge, 10)),
        48,
    ),
    Case("`Sign`, loaded to go on with bursts: the lowest score", trials.lowest_with_bursts, 47),
    Case("`Sign` with 100 added to each reward", final_score(partial(Sign, offset=100), 30_000, less=5000), 48),
    Case("CartPole as 1000 x + 5000, with a bias nudged", trials.after_initialising(trials.nudge_a_bias), 440),
    Case("CartPole as 1000 x + 5000, with every layer redrawn", trials.after_initialising(trials.draw_every_layer), 440),
    Case("`Invest`, starting late", final_score(partial(Invest, latest_start=2), 40_000, Invest), 105),
    Case("`Invest`, with a held clock", final_score(partial(Invest, "held"), 40_000), 105),
    Case("`Invest`, with a noisy clock", final_score(partial(Invest, "noisy"), 40_000), 105),
    Case("`Upkeep`", trials.upkeep(0.0), 1, "BNA"),
    Case("`Upkeep` with an odometer", trials.upkeep(0.5), 1, "BNA"),
    Case("`Aim` within 1,000", final_score(Aim, 50_000), 0.9),
    Case("`Shop` up to 500", final_score(Shop, 100_000), -1500),
    Case("`Shop` up to 2,000", final_score(partial(Shop, 2000), 400_000), -1500, "RBN"),
    Case("`Gamble(1)`", trials.gamble(1), 0.9, "RBN"),
    Case("`Gamble(-1)`", trials.gamble(-1), 0.9, "RBN"),
    Case("`Carts`", trials.carts, -4100, "AV"),
    Case("`Market`", final_score(Market, 100_000), 0.93, "RB"),
    Case("`Thermostat`", final_score(Thermostat, 100_000), 58, "RB"),
    Case("`Spot`", final_score(Spot, 100_000), -0.01, "RB"),
    *(
        Case(f"`Dial` in [{low}, {high}]", final_score(partial(Dial, low, high), 100_000), -0.06, "RB")
        for low, high in ((5, 35), (-2000, 2000), (-0.01, 0.01))
    ),
    Case("`Inventory` after 300,000 steps", final_score(Inventory, 300_000), -9500, "B"),
    Case("`Inventory` after 400,000 steps", final_score(Inventory, 400_000), -9100, "N"),
    *in_other_units(
        "CartPole", 475, cartpole, lambda: Rescaled(cartpole(), np.array([3000, -5, 0.1, 0]), np.array([50, 0.01, 1e-3, 1e4]))
    ),
    shocked("CartPole with one reward of -1e5", lambda reward, step: -1e5 if step == 1500 else reward),
    shocked("CartPole with rewards x 1,000 at first", lambda reward, step: reward * (1000 if step <= 2000 else 1)),
    *in_other_units("`Dial`", -0.6, lambda: Monitor(Dial(-1, 1)), lambda: Rescaled(Monitor(Dial(100, 5000)), 3000, 50)),
    Case("CartPole's lowest mean after 475, in 1M steps", trials.lowest_after_solving, 450, "RB"),
    Case("CartPole after 200 episodes", trials.after_200_episodes, 490, "RB"),
    Case("A cloned expert's lowest 5-episode mean", trials.lowest_after_cloning(), 400, "RB"),
    Case("A cloned expert's, as 1000 x + 5000", trials.lowest_after_cloning(trials.SHIFT, trials.SCALE), 400, "RB"),
]


def run(trial, letter, seed):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return trial(partial(LEARNERS[letter][1], "MlpPolicy", seed=seed, device="cpu"))


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def judged(case, results, plain):
    """A cell's text, and whether it holds."""
    if case.bar is None:
        return figure(np.median(results)), True
    if case.plain:
        ratio = np.median(results) / np.median(plain)
        return f"{ratio:.2f}", ratio <= case.bar
    n_met = np.count_nonzero(np.array(results) >= case.bar)
    return f"{figure(np.median(results))} ({figure(min(results))}), {n_met}", n_met >= 0.9 * len(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose name contains one of these")
    parser.add_argument("--learners", default="".join(LEARNERS), help="some of the letters R, B, N, A and V")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    chosen = [case for case in CASES if any(word in case.name for word in args.only)]
    cases = [case for case in CASES if case in chosen or any(case.name == other.plain for other in chosen)]
    cells = [(case, letter) for case in cases for letter in args.learners if letter in case.learners]
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    jobs = (delayed(run)(case.trial, letter, seed) for case, letter in cells for seed in seeds)
    stream, results, n_missed = Parallel(args.jobs, return_as="generator", batch_size=1)(jobs), {}, 0
    print_header("Case", "Bar", *(LEARNERS[letter][0] for letter in args.learners))
    for case in cases:
        row = dict.fromkeys(args.learners, "")
        for letter in (letter for letter in args.learners if letter in case.learners):
            results[case.name, letter] = [next(stream) for _ in seeds]
            text, holds = judged(case, results[case.name, letter], results.get((case.plain, letter)))
            row[letter], n_missed = text if holds else f"**{text}**", n_missed + (not holds)
        print_row(case.name, "" if case.bar is None else figure(case.bar), *row.values())
    print(f"\n{len(cells) - n_missed} of {len(cells)} cells hold. The others are in bold.")
    sys.exit(n_missed > 0)


if __name__ == "__main__":
    main()
