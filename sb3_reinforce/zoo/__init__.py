"""RL Zoo as our command line: ``python -m sb3_reinforce.zoo train`` and ``enjoy``."""
