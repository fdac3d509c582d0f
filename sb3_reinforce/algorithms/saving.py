"""Writing a zip without risk to the one before it, and checking one before it is opened."""

import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

from sb3_reinforce.extras import import_extra

FORMAT_VERSION = 1


def write_safely(path: Any, content: io.BytesIO) -> None:
    """Write to an open file; or to a path, by replacing what is there only once the new file is whole."""
    if not isinstance(path, str | os.PathLike):
        open_path(path, "w").write(content.getbuffer())
        return
    target = Path(path)
    target = (target if target.suffix else target.with_name(f"{target.name}.zip")).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def check_zip(path: Any, algorithm: str) -> None:
    """Refuse a file that is damaged, another algorithm's, or from a later release."""
    file = open_path(path, "r", suffix="zip")
    start = file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                content = archive.read(name)  # which verifies its checksum
                if name.endswith(".pth") and not zipfile.is_zipfile(io.BytesIO(content)):
                    raise zipfile.BadZipFile(f"{name} is cut short")
            data = json.loads(archive.read("data"))
            members = archive.namelist()
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, OSError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a saved model's zip ({error}). Use another copy or checkpoint."
        ) from error
    finally:
        file.seek(start) if file is path else file.close()
    if (saved_by := data.get("algorithm")) != algorithm:
        raise ValueError(
            f"{path} was saved by {saved_by or 'another algorithm, such as PPO or A2C'}, not by {algorithm}. Load it with "
            "that class. To carry its weights over, use model.policy.load_state_dict(other.policy.state_dict())."
        )
    if data.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {data['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade sb3-reinforce."
        )
    if missing := [name for name in data.get("state_dicts", ()) if f"{name}.pth" not in members]:
        raise ValueError(f"{path} is damaged: it lacks {', '.join(missing)}. Use another copy or checkpoint.")
    if str(data.get("policy_class", {}).get("__module__")).startswith("sb3_contrib"):
        import_extra("sb3_contrib", "contrib")
