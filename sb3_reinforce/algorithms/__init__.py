"""The SB3 classes, which put rollouts, estimators and policies together."""
