"""RL Zoo's own commands, with our algorithms and hyperparameters registered."""

import argparse
import runpy
import sys
from typing import Any

from sb3_reinforce.extras import import_extra

COMMANDS = ("train", "enjoy", "record_video")
USAGE = f"""usage: python -m sb3_reinforce.zoo {{{",".join(COMMANDS)}}} --algo ALGO --env ENV [RL Zoo's options]

ALGO is reinforce, baseline_reinforce, actor_critic, or any of RL Zoo's. Add --help after a command for its options."""


def enjoy_defaults(arguments: list[str]) -> list[str]:
    """RL Zoo would look among its published agents, not where ``train`` saves; and no greedy policy leaves the corridor."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env", default="")
    parser.add_argument("--deterministic", action="store_true")
    known, _ = parser.parse_known_args(arguments)
    stochastic = known.env.startswith("ShortCorridor") and not known.deterministic
    return ["--folder", "logs", *["--stochastic"] * stochastic]


def record_video() -> None:
    """RL Zoo's is a script, and unlike ``enjoy`` it forgets the hyperparameter file's ``env_kwargs``."""
    utils: Any = import_extra("rl_zoo3.utils", "zoo")
    create = utils.create_test_env

    def create_as_trained(*args: Any, hyperparams: dict[str, Any], env_kwargs: dict[str, Any], **options: Any) -> Any:
        return create(*args, hyperparams=hyperparams, env_kwargs=hyperparams.get("env_kwargs", {}) | env_kwargs, **options)

    utils.create_test_env = create_as_trained
    try:
        runpy.run_module("rl_zoo3.record_video", run_name="__main__")
    finally:
        utils.create_test_env = create


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in COMMANDS:
        print(USAGE)
        raise SystemExit(0 if command in ("-h", "--help") else 2)
    import_extra("rl_zoo3", "zoo")
    run = record_video if command == "record_video" else getattr(import_extra(f"rl_zoo3.{command}", "zoo"), command)
    from sb3_reinforce.zoo.registration import register

    register()
    sys.argv[1:2] = [] if command == "train" else enjoy_defaults(sys.argv[2:])
    run()


if __name__ == "__main__":
    main()
