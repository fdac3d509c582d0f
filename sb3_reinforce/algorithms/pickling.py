"""Pickling a model's attributes so that they name our classes by their public names, whose files may then move."""

import base64
import io
from importlib import import_module
from typing import Any

import cloudpickle
from stable_baselines3.common.save_util import is_json_serializable


class _PublicPickler(cloudpickle.Pickler):
    renamed = False

    def reducer_override(self, value: Any) -> Any:
        package = import_module("sb3_reinforce")
        if isinstance(value, type) and value is vars(package).get(name := value.__name__):
            self.renamed = True
            return getattr, (package, name)
        return super().reducer_override(value)


def with_public_names(value: Any) -> Any:
    """``value``; or, if it refers to a class of ours, its entry in the zip's data in SB3's own form."""
    if is_json_serializable(value):
        return value
    pickler = _PublicPickler(content := io.BytesIO())
    pickler.dump(value)
    if not pickler.renamed:
        return value
    return {":type:": str(type(value)), ":serialized:": base64.b64encode(content.getbuffer()).decode()}
