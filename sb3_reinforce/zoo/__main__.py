"""RL Zoo's own commands, with our algorithms and hyperparameters registered."""

import argparse
import sys

from sb3_reinforce.extras import import_extra

COMMANDS = ("train", "enjoy")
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


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in COMMANDS:
        print(USAGE)
        raise SystemExit(0 if command in ("-h", "--help") else 2)
    run = getattr(import_extra(f"rl_zoo3.{command}", "zoo"), command)
    from sb3_reinforce.zoo.registration import register

    register()
    sys.argv[1:2] = enjoy_defaults(sys.argv[2:]) if command == "enjoy" else []
    run()


if __name__ == "__main__":
    main()
