"""Reports of runs and guards."""

from pathlib import Path

from unbluff.errors import InputError
from unbluff.evaluation.report import read_run_or_guard, render_report
from unbluff.evaluation.report.tables import TABLE_SUFFIXES, write_score_tables
from unbluff.jobs.atomic_io import PathLike
from unbluff.jobs.outputs import update_directory
from unbluff.jobs.ownership import can_replace_file


def report(*folders: PathLike, out: PathLike = "report.html") -> Path:
    """Write one report for these runs and guards, and return its path. No model is loaded.

    Args:
        out: The file to write: a self-contained page (.html), or tables of scores (.csv, .md or .tex).
    """
    path = Path(out).expanduser()
    if not folders:
        raise InputError("folders must name at least one run or guard.")
    if (
        path.suffix.lower() not in (".html", ".htm", *TABLE_SUFFIXES)
        or path.is_dir()
        or not path.parent.is_dir()
    ):
        raise InputError(f"out must be an .html, .csv, .md or .tex file in an existing directory, got {out}.")
    if not can_replace_file(path):
        raise InputError(f"{path} was modified, or not written by unbluff.\nChoose another path, or move it.")
    with update_directory(path.parent) as staging_directory:
        if path.suffix.lower() in TABLE_SUFFIXES:
            write_score_tables(folders, staging_directory / path.name)
        else:
            (staging_directory / path.name).write_bytes(
                render_report([read_run_or_guard(directory) for directory in folders]).encode()
            )
    return path
