"""Quicker ways to the same result, for exact stock types. No algorithm needs them to be understood."""
