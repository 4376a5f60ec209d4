"""Directory locks and atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from unbluff.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def lock_directory(directory: Path) -> Iterator[Path]:
    """Acquire the lock that all commands share for `directory`, and yield a scratch directory.

    The lock is released when the process exits. It is outside `directory`, which can therefore be renamed while locked.
    A mount point, or a directory with a read-only parent, cannot be renamed and contains its lock.
    """
    directory = directory.resolve()
    is_fixed = directory.is_dir() and (directory.is_mount() or not os.access(directory.parent, os.W_OK))
    scratch_directory = (directory if is_fixed else directory.parent) / f".{directory.name}.saving"
    try:
        scratch_directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(scratch_directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing to {directory}. Wait for it, or choose another directory."
        ) from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write to the directory {directory}: {error.strerror}.") from None
    with lock:
        _restore_directory(scratch_directory, directory)
        try:
            yield scratch_directory
        finally:
            _restore_directory(scratch_directory, directory)
            shutil.rmtree(scratch_directory, ignore_errors=True)


def _restore_directory(scratch_directory: Path, directory: Path) -> None:
    """Undo a replacement that was interrupted between its two renames."""
    if (scratch_directory / "old").exists() and not directory.exists():
        (scratch_directory / "old").rename(directory)


@contextmanager
def create_locked_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` and create it. If the block fails, a new directory that is still empty is removed."""
    with lock_directory(directory):
        is_new = not directory.exists()
        try:
            directory.mkdir(exist_ok=True)
        except (FileExistsError, PermissionError) as error:
            raise InputError(f"Cannot write to the directory {directory}: {error.strerror}.") from None
        try:
            yield
        except BaseException:
            if is_new and not any(directory.glob("*")):
                shutil.rmtree(directory, ignore_errors=True)
            raise


def write_file_atomically(path: Path, content: bytes) -> None:
    """Replace `path` atomically and unconditionally. For files that users see, use `jobs.outputs`."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        temporary_path.write_bytes(content)
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
