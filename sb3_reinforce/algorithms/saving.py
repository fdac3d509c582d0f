"""Writing a zip without risk to the one before it, and checking one before it is opened."""

import errno
import io
import json
import os
import re
import shutil
import uuid
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

from sb3_reinforce.extras import import_extra

FORMAT_VERSION = 3


def write_safely(path: Any, content: io.BytesIO) -> None:
    """Write to an open file; or to a path, where a failure leaves any earlier file whole, with its mode and owner."""
    if not isinstance(path, str | os.PathLike):
        open_path(path, "w").write(content.getbuffer())
        return
    target = Path(path)
    target = (target if target.suffix else target.with_name(f"{target.name}.zip")).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file():
        # A rename would not ask the file's permission, and root is never asked.
        if not target.stat().st_mode & 0o222:
            raise PermissionError(errno.EACCES, "The file is read-only. Make it writable, or choose another name", str(target))
        os.close(os.open(target, os.O_WRONLY))
    if _replaced(target, content.getvalue()):
        return
    old = target.read_bytes()
    try:
        _overwrite(target, content.getvalue())
    except BaseException:
        _overwrite(target, old)
        raise


def _overwrite(path: Path, content: bytes) -> None:
    with path.open("r+b") as file:  # "wb" would give up the disk space first
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())


def _replaced(target: Path, content: bytes) -> bool:
    """Put a new file in the target's place, once it is whole. False if no new file can pass for the old one."""
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if not target.is_file():
            temporary.touch()
        elif not _made_twin(target, temporary):
            return False
        _overwrite(temporary, content)
        with suppress(OSError):  # the target is a mount
            temporary.replace(target)
        return not temporary.exists()
    finally:
        with suppress(OSError):
            temporary.unlink()


def _made_twin(original: Path, twin: Path) -> bool:
    """An empty file with the same owner and mode, if the folder and the drive allow one. Hard links cannot be copied."""
    with suppress(OSError):
        twin.touch()
        old, new = original.stat(), twin.stat()
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(twin, old.st_uid, old.st_gid)
        shutil.copystat(original, twin)
        return old.st_nlink == 1
    return False


def check_zip(path: Any, algorithm: str) -> tuple[dict[str, Any], str]:
    """The zip's data, still pickled, and the version of Python that wrote it.

    Refuses a file that is damaged, another algorithm's, or from a later release.
    """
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
            system = archive.read("system_info.txt") if "system_info.txt" in members else b""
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
    python = re.search(rb"Python: (\d+\.\d+)", system)
    return data, python[1].decode() if python else "of an unknown version"
