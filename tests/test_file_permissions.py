"""Saving over a file respects its mode and owner, as writing into it would."""

import errno
import io
import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from sb3_reinforce import REINFORCE
from sb3_reinforce.algorithms.saving import write_safely
from tests.helpers import quick

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
USER, OTHER = 54321, 54322
ROOT = sys.platform != "win32" and os.geteuid() == 0
needs_root = pytest.mark.skipif(not ROOT, reason="only root can give a file away")


@pytest.fixture
def target():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is closed to other users
        (path := Path(folder, "model.zip")).write_bytes(b"the old model")
        if ROOT:
            for one in (folder, path):
                os.chown(one, USER, USER)
        yield path


def save_as_user(path):
    """Write b"new" in a child process without root's privileges. Returns "saved", "denied" or "failed"."""
    if not (child := os.fork()):
        outcome = 2
        try:
            if ROOT:
                os.setgroups([])
                os.setgid(USER)
                os.setuid(USER)
            write_safely(path, io.BytesIO(b"new"))
            outcome = 0
        except PermissionError:
            outcome = 1
        finally:
            os._exit(outcome)
    return ("saved", "denied", "failed")[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


def state(path):
    assert list(path.parent.iterdir()) == [path]
    return path.read_bytes(), stat.S_IMODE(path.stat().st_mode), path.stat().st_uid, path.stat().st_gid


def test_a_read_only_zip_is_not_replaced(target):
    target.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        quick(REINFORCE).save(target)
    assert save_as_user(target) == "denied" and state(target)[0] == b"the old model"


def test_mode_and_owner_are_kept(target):
    target.chmod(0o640)
    before = state(target)
    write_safely(target, io.BytesIO(b"new"))
    assert state(target) == (b"new", *before[1:])


@needs_root
@pytest.mark.parametrize(("mode", "outcome", "content"), [(0o644, "denied", b"the old model"), (0o666, "saved", b"new")])
def test_another_users_file_stays_theirs(target, mode, outcome, content):
    os.chown(target, OTHER, OTHER)
    target.chmod(mode)
    assert save_as_user(target) == outcome and state(target) == (content, mode, OTHER, OTHER)


@pytest.mark.parametrize(("full", "outcome", "content"), [(False, "saved", b"new"), (True, "failed", b"the old model")])
def test_a_writable_file_in_a_read_only_folder_is_saved_or_left_whole(target, monkeypatch, full, outcome, content):
    def fsync(_):
        raise OSError("No space left on device")

    if full:
        monkeypatch.setattr("os.fsync", fsync)
    target.parent.chmod(0o555)
    assert save_as_user(target) == outcome and state(target)[0] == content
    target.parent.chmod(0o755)


def test_a_hard_link_sees_the_new_model(target):
    (link := target.with_name("latest.zip")).hardlink_to(target)
    write_safely(target, io.BytesIO(b"new"))
    assert link.read_bytes() == b"new"


@pytest.mark.parametrize("function", ["chmod", "utime", "replace"])
def test_a_drive_that_lacks_an_operation_is_saved_to_again(target, monkeypatch, function):
    def unsupported(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, function, unsupported)
    write_safely(target, io.BytesIO(b"new"))
    assert state(target)[0] == b"new"
