"""Writes outputs atomically. Only unmodified files that unbluff wrote are replaced."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from unbluff.errors import InputError
from unbluff.jobs.atomic_io import PathLike, lock_directory, sync_file
from unbluff.jobs.ownership import (
    MANIFEST,
    OutputKind,
    can_replace_file,
    find_conflict,
    hash_file,
    read_manifest,
)

# The arguments and the scratch directory of the innermost `reserve_directory` block.
_reservation: ContextVar[tuple[Path, OutputKind, Path] | None] = ContextVar("reservation", default=None)


def check_output_directory(directory: PathLike, kind: OutputKind) -> None:
    directory = Path(directory).expanduser()
    if conflict := find_conflict(directory, kind):
        raise InputError(
            f"{directory} exists and contains something other than {kind.description}: {conflict}.\n"
            "Choose another output directory, or move that file."
        )


@contextmanager
def reserve_directory(directory: PathLike, kind: OutputKind) -> Iterator[Path]:
    """Lock and check `directory`, and yield its scratch directory. A nested call reuses the reservation.

    A command calls this before a long computation that ends with `replace_directory`.
    """
    directory = Path(directory).expanduser().resolve()
    if (reservation := _reservation.get()) and reservation[:2] == (directory, kind):
        yield reservation[2]
        return
    with lock_directory(directory) as scratch_directory:
        if scratch_directory.parent == directory:
            raise InputError(
                f"Cannot replace {directory}: it is a mount point, or its parent is read-only.\n"
                "Choose a subdirectory of it."
            )
        check_output_directory(directory, kind)
        token = _reservation.set((directory, kind, scratch_directory))
        try:
            yield scratch_directory
        finally:
            _reservation.reset(token)


@contextmanager
def replace_directory(directory: PathLike, kind: OutputKind) -> Iterator[Path]:
    """Yield an empty staging directory, which replaces `directory` if the block succeeds.

    The block must write `kind`'s record file. If `directory` has gained or changed a file meanwhile, it is
    left as it is, the new output is saved beside it, and an `InputError` names both.
    """
    directory = Path(directory).expanduser().resolve()
    with reserve_directory(directory, kind) as scratch_directory:
        staging_directory, old_directory = scratch_directory / "new", scratch_directory / "old"
        for leftover in (staging_directory, old_directory):
            shutil.rmtree(leftover, ignore_errors=True)
        staging_directory.mkdir()
        yield staging_directory
        _finalize_files(staging_directory, kind)

        # Hashing a large model takes seconds, so the stats detect a write that occurs during the check.
        stats = _stat_files(directory)
        conflict = find_conflict(directory, kind)
        if not conflict and _stat_files(directory) != stats:
            conflict = "another process is writing to it"
        if conflict:
            _keep_staged_output(staging_directory, Path(f"{directory}.new"), directory, conflict)
        if directory.exists():
            directory.rename(old_directory)
        staging_directory.rename(directory)


@contextmanager
def update_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, whose files move into `directory` if the block succeeds.

    If one of them would overwrite a user's file, none moves: they are saved in a subdirectory instead, and
    an `InputError` names it.
    """
    with TemporaryDirectory(prefix=".unbluff-", suffix=".partial", dir=directory) as scratch_directory:
        staging_directory = Path(scratch_directory, "new")
        staging_directory.mkdir()
        yield staging_directory
        moves = {path: directory / path.name for path in sorted(staging_directory.iterdir())}
        for source, target in moves.items():
            sync_file(source)
            if not can_replace_file(target):
                conflict = f"{target.name} was modified, or not written by unbluff"
                _append_to_manifest(staging_directory, list(moves))
                _keep_staged_output(staging_directory, directory / "new", directory, conflict)
        # Both versions are listed first, so every file is still recognized after a crash between two moves.
        _append_to_manifest(directory, [*filter(Path.exists, moves.values()), *moves])
        for source, target in moves.items():
            source.replace(target)


def write_output_file(path: Path, content: bytes) -> Path:
    """Write `content` to `path`, or to NAME-2.EXT and so on if that is a user's file. Return the path used."""
    path = next(filter(can_replace_file, _generate_numbered_paths(path, path.suffix)))
    with update_directory(path.parent) as staging_directory:
        (staging_directory / path.name).write_bytes(content)
    return path


def _finalize_files(directory: Path, kind: OutputKind) -> None:
    """Add the files' hashes to the record file, unless it has them, and flush all files to disk."""
    record_path, record = directory / kind.record_name, kind.read_record(directory)
    paths = sorted(filter(Path.is_file, directory.rglob("*")))
    if "sha256" not in record:
        record["sha256"] = {
            path.relative_to(directory).as_posix(): hash_file(path) for path in paths if path != record_path
        }
        record_path.write_text(json.dumps(record, indent=2), encoding="utf-8")
    for path in paths:
        sync_file(path)


def _append_to_manifest(directory: Path, paths: list[Path]) -> None:
    """One append is atomic, so commands that write different files to `directory` need no common lock."""
    listed_hashes = read_manifest(directory)
    entries = dict.fromkeys((hash_file(path), path.name) for path in paths)
    lines = [f"{digest}  {name}\n" for digest, name in entries if digest not in listed_hashes.get(name, ())]
    with (directory / MANIFEST).open("a", encoding="utf-8", errors="surrogateescape") as file:
        file.write("".join(lines))
    sync_file(directory / MANIFEST)


def _stat_files(directory: Path) -> dict[Path, tuple[int, int]]:
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in directory.rglob("*")}


def _keep_staged_output(staging_directory: Path, target: Path, directory: Path, conflict: str) -> NoReturn:
    target = next(path for path in _generate_numbered_paths(target) if not path.exists())
    staging_directory.rename(target)
    raise InputError(
        f"{directory} changed while the command ran, and was left as it is: {conflict}.\n"
        f"The new output is complete, and was saved to {target} instead."
    )


def _generate_numbered_paths(path: Path, suffix: str = "") -> Iterator[Path]:
    yield path
    for number in count(2):
        yield path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}")
