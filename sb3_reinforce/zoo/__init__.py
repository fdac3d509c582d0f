"""RL Zoo as our command line: ``python -m sb3_reinforce.zoo train``, ``enjoy`` and ``record_video``."""
