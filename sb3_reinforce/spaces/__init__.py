"""Observations and actions of every kind of space: mapping and stacking them, and passing them to and from the env."""
