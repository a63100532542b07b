import errno
import itertools
import os
import stat
import sys
import types

import pytest

from rlparts import ValidationError
from rlparts.saving import atomic_file
from rlparts.saving.atomic_file import replacing, resolve

fcntl = pytest.importorskip("fcntl")


def write(path, content=b"new"):
    with replacing(path) as file:
        file.write(content)


def names(folder):
    return sorted(os.listdir(folder))


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file[1]").write_bytes(b"old")
    return path


@pytest.fixture
def leftover(path):
    (leftover := path.with_name(f"{path.name}.{'0' * 16}.partial")).write_bytes(b"torn")
    return leftover


def test_the_old_file_stays_until_the_new_one_is_whole(path):
    path.chmod(0o600)
    with pytest.raises(ZeroDivisionError), replacing(path) as file:
        file.write(b"half")
        assert stat.S_IMODE(os.stat(file.name).st_mode) == 0o600
        raise ZeroDivisionError
    assert path.read_bytes() == b"old" and names(path.parent) == [path.name]
    write(path)
    assert path.read_bytes() == b"new" and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_home_symlinks_and_bare_names(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    (link := path.with_name("link")).symlink_to(path)
    write("~/link")
    assert link.is_symlink() and path.read_bytes() == b"new" and resolve("~/link") == str(path)
    monkeypatch.chdir(path.parent)
    write(path.name, b"bare")
    assert path.read_bytes() == b"bare"


@pytest.mark.parametrize("call", [write, resolve])
def test_errors_name_the_path_as_it_was_given(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.mkdir("folder")
    with pytest.raises(FileNotFoundError, match=r"'missing/file'$"):
        call("missing/file")
    with pytest.raises(IsADirectoryError, match=r"'folder'$"):
        call("folder")
    with pytest.raises(ValidationError, match=r"FIFO.* pipe"):
        call("pipe")
    for bad in None, 1, b"file":
        with pytest.raises(ValidationError, match=r"^path"):
            call(bad)
    assert names(tmp_path) == ["folder", "pipe"] and stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_a_file_that_cannot_be_created_is_named_too(tmp_path):
    with pytest.raises(OSError, match=r"xxx\.\w+\.partial'$"):
        write(tmp_path / ("x" * 250))


def test_only_a_dead_writers_file_is_removed(path, leftover, monkeypatch):
    real_flock = fcntl.flock

    def nfs_flock(file, operation):
        return (real_flock if file.writable() else failing(errno.EBADF))(file, operation)

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    os.utime(leftover, (0, 0))
    with leftover.open("ab") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        write(path)
        assert leftover.exists()
    os.utime(leftover)
    write(path)
    assert names(path.parent) == [path.name]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_leftover_goes_by_its_age(path, leftover, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    write(path)
    assert path.read_bytes() == b"new" and leftover.exists()
    os.utime(leftover, (0, 0))
    write(path)
    assert names(path.parent) == [path.name]


def test_a_file_removed_before_it_was_locked_is_made_again(path, monkeypatch):
    removed = []

    def flock(file, operation):
        if not removed:
            removed.append(os.unlink(file.name))

    monkeypatch.setattr(fcntl, "flock", flock)
    write(path)
    assert removed and path.read_bytes() == b"new" and names(path.parent) == [path.name]


def test_only_the_files_own_sync_has_to_work(path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append(stat.S_ISDIR(os.fstat(descriptor).st_mode))
        if synced[-1]:
            raise OSError(errno.EINVAL, "not here")

    monkeypatch.setattr(os, "fsync", fsync)
    write(path)
    assert synced == [False, True] and path.read_bytes() == b"new"
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="space"):
        write(path, b"newer")
    assert path.read_bytes() == b"new" and names(path.parent) == [path.name]


@pytest.fixture
def windows(monkeypatch):
    """An `os` that, like Windows, neither renames nor removes an open file, and opens no folder."""
    files = []

    def unless_open(call):
        def guarded(*paths):
            if any(file.name in paths and not file.closed for file in files):
                raise PermissionError(errno.EACCES, "in use")
            call(*paths)

        return guarded

    def tracked_open(*args):
        files.append(open(*args))  # noqa: SIM115
        return files[-1]

    changes = {"name": "nt", "open": failing(errno.EACCES)}
    changes |= {"unlink": unless_open(os.unlink), "replace": unless_open(os.replace)}
    monkeypatch.setattr(atomic_file, "os", types.SimpleNamespace(**vars(os) | changes))
    monkeypatch.setattr(atomic_file, "open", tracked_open, raising=False)
    monkeypatch.delattr(atomic_file, "fcntl")
    return tracked_open


def test_windows(path, leftover, windows):
    with windows(str(leftover), "ab"):
        write(path)
    assert path.read_bytes() == b"new" and leftover.exists()
    with pytest.raises(ZeroDivisionError), replacing(path):
        raise ZeroDivisionError
    assert names(path.parent) == [path.name]


def write_interrupted(path, line, handler):
    """Call `handler` before the given line of a write. Tells whether there are so many lines."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if frame.f_globals is vars(atomic_file):
            if event == "line" and next(lines) == line:
                handler()
            return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        write(path)
    finally:
        sys.settrace(before)
    return next(lines) > line


@pytest.mark.parametrize("system", ["posix", "windows"])
def test_a_handler_can_save_inside_a_save(path, leftover, system, request):
    if system == "windows":
        request.getfixturevalue("windows")
    results = set()
    for line in itertools.count():
        leftover.write_bytes(b"torn")
        if not write_interrupted(path, line, lambda: write(path, b"inner")):
            break
        results.add(path.read_bytes())
        assert names(path.parent) == [path.name]
    assert results == {b"new", b"inner"}


# A trace can raise between a `with` block and its exit, and the collector then closes the file.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_at_any_line_leaves_a_whole_file(path):
    def interrupt():
        raise KeyboardInterrupt

    results = set()
    for line in itertools.count():
        try:
            write_interrupted(path, line, interrupt)
            break
        except KeyboardInterrupt:
            results.add(path.read_bytes())
        write(path, b"old")
        assert names(path.parent) == [path.name]
    assert results == {b"old", b"new"}
