"""Late imports of optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which extra of this package brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature needs {error.name}, from sb3-reinforce's '{extra}' extra. "
            f'In a clone of sb3-reinforce, run: pip install ".[{extra}]"'
        ) from error
