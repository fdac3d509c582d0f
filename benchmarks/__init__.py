"""Run each module from the repository's root, as in ``python -m benchmarks.speed``. Figures are for one thread."""

import math
import os

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
for variable in THREAD_VARIABLES:
    os.environ[variable] = "1"


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def cost_of_solving(run, score):
    """The episodes, steps and seconds that a ``Run`` needed to reach ``score``: infinite if it never did."""
    end = run.solved_at(score)
    return (math.inf,) * 3 if end is None else (end + 1, run.steps[end], run.seconds[end])
