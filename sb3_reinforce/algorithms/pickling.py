"""The attributes that a zip holds as pickles, and what stands in for one that cannot be read here."""

import base64
import io
import pickle
import platform
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType
from typing import Any, override

import cloudpickle
from stable_baselines3.common.save_util import is_json_serializable

PICKLED, LOST = ":serialized:", ":lost:"


@dataclass(frozen=True)
class Lost:
    """An attribute that could not be loaded. Like None it is false, so a model can be built around it, and predict."""

    reason: str

    def __bool__(self) -> bool:
        return False


def describe_lost(attributes: dict[str, Any]) -> str:
    """Each lost one of them, with its cure; empty if there is none."""
    lost = {name: value for name, value in attributes.items() if isinstance(value, Lost)}
    if not lost:
        return ""
    groups = {one.reason: [name for name in lost if lost[name] == one] for one in lost.values()}
    reasons = " ".join(f"The saved {' and '.join(names)} {reason}." for reason, names in groups.items())
    replacements = ", ".join(f"{name!r}: ..." for name in lost)
    return f"{reasons} Pass your own: load(path, custom_objects={{{replacements}}})."


class _Pickler(cloudpickle.Pickler):
    """Refers to our classes by their public names, so that their files are free to move."""

    def __init__(self, file: io.BytesIO, name: str, model: Any) -> None:
        super().__init__(file)
        self._name, self._model, self._package, self.differs = name, model, import_module("sb3_reinforce"), False

    @override
    def reducer_override(self, value: Any) -> Any:
        if value is self._model or value is self._model.policy:
            raise ValueError(
                f"{self._name} refers to the model or its policy. The zip would hold a second copy, and after load() it would "
                f"read that stale one. Call save(path, exclude=[{self._name!r}]), and set model.{self._name} after loading."
            )
        if isinstance(value, type) and value is vars(self._package).get(name := value.__name__):
            self.differs = True
            return getattr, (self._package, name)
        try:
            return super().reducer_override(value)
        except NameError:  # cloudpickle evaluated a function's annotations, and only a type checker knows their names
            self.differs, twin = True, FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
            twin.__defaults__, twin.__kwdefaults__, twin.__dict__ = value.__defaults__, value.__kwdefaults__, vars(value)
            return super().reducer_override(twin)


def zip_entry(name: str, value: Any, model: Any) -> Any:
    """``value`` itself, for SB3 to write; or, if our pickle of it differs from SB3's, ours in SB3's form."""
    if isinstance(value, Lost):
        return {LOST: value.reason}
    if is_json_serializable(value):
        return value
    pickler = _Pickler(content := io.BytesIO(), name, model)
    pickler.dump(value)
    if not pickler.differs and name != "running_statistics":  # SB3 would also print all of their arrays as text
        return value
    return {":type:": str(type(value)), PICKLED: base64.b64encode(content.getbuffer()).decode()}


def read_entry(name: str, entry: Any, saved_python: str) -> Any:
    """The value of one of a zip's entries, or a ``Lost``.

    :param saved_python: The version that wrote it, such as ``"3.14"``.
    """
    if not isinstance(entry, dict) or not entry.keys() & {PICKLED, LOST}:
        return entry
    if LOST in entry:
        return Lost(entry[LOST])
    content = base64.b64decode(entry[PICKLED])
    # A lambda, or a function or class of the main script, is pickled as bytecode. Another Python's crashes the interpreter.
    holds_bytecode = b"_builtin_type" in content and b"CodeType" in content
    if holds_bytecode and not platform.python_version().startswith(f"{saved_python}."):
        return Lost(f"cannot run here, as Python {saved_python} compiled it")
    try:
        return pickle.loads(content)
    except ImportError as error:
        raise ImportError(
            f"The saved {name} needs the module {error.name!r}, which cannot be imported here. Install it, or pass "
            f"a replacement to load(): {name}=... for an argument, or custom_objects={{{name!r}: ...}}."
        ) from error
    except (AttributeError, TypeError, RuntimeError) as error:  # SB3 would go on with the argument's default
        return Lost(f"cannot be rebuilt ({error})")
