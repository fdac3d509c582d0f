"""The attributes that a zip holds as pickles."""

import base64
import io
from importlib import import_module
from typing import Any

import cloudpickle
from stable_baselines3.common.save_util import is_json_serializable


class _Pickler(cloudpickle.Pickler):
    """Refers to our classes by their public names, so that their files are free to move."""

    def __init__(self, file: io.BytesIO, name: str, model: Any) -> None:
        super().__init__(file)
        self._name, self._model, self._package, self.renamed = name, model, import_module("sb3_reinforce"), False

    def reducer_override(self, value: Any) -> Any:
        if value is self._model or value is self._model.policy:
            raise ValueError(
                f"{self._name} refers to the model or its policy. The zip would hold a second copy, and after load() it would "
                f"read that stale one. Call save(path, exclude=[{self._name!r}]), and set model.{self._name} after loading."
            )
        if isinstance(value, type) and value is vars(self._package).get(name := value.__name__):
            self.renamed = True
            return getattr, (self._package, name)
        return super().reducer_override(value)


def zip_entry(name: str, value: Any, model: Any) -> Any:
    """``value`` itself, for SB3 to write; or, if it refers to a class of ours, our pickle of it in SB3's form."""
    if is_json_serializable(value):
        return value
    pickler = _Pickler(content := io.BytesIO(), name, model)
    pickler.dump(value)
    if not pickler.renamed:
        return value
    return {":type:": str(type(value)), ":serialized:": base64.b64encode(content.getbuffer()).decode()}


def check_loadable(entries: dict[str, Any]) -> None:
    """Name the entry whose module is missing."""
    for name, entry in entries.items():
        if isinstance(entry, dict) and ":serialized:" in entry:
            try:
                cloudpickle.loads(base64.b64decode(entry[":serialized:"]))
            except ImportError as error:
                raise ImportError(
                    f"The saved {name} needs the module {error.name!r}, which cannot be imported here. Install it, or pass "
                    f"a replacement to load(): {name}=... for an argument, or custom_objects={{{name!r}: ...}}."
                ) from error
