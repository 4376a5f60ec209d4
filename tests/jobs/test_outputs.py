"""Commands replace only unmodified outputs of unbluff."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny

import unbluff
from unbluff.checkpoints import writing
from unbluff.engine import Scheduler
from unbluff.errors import InputError
from unbluff.evaluation.runs import Run
from unbluff.jobs.outputs import write_output_file
from unbluff.jobs.ownership import is_unbluff_output
from unbluff.methods import induce

LEGACY_OUTPUTS = Path(__file__).parent / "outputs-v1"  # written by commit 5c9563f, which stored no hashes
ROWS = [{"question": f"Is it {n}?", "answer": "yes", "wrong": "never"} for n in range(3)]
COMMANDS = {
    "export": lambda out: unbluff.export(tiny.get_network_and_model()[1], "pli", out=out),
    "adapter": lambda out: unbluff.induce(ROWS, tiny.get_network_and_model()[1], out=out, epochs=1),
    "run": lambda out: unbluff.evaluate(ROWS, tiny.get_network_and_model()[1], out=out, judge="match"),
}
HOOKS = {
    "export": (writing, "_compute_reload_difference"),
    "adapter": (induce, "_compute_token_losses"),
    "run": (Scheduler, "run_step"),
}
RECORD_NAMES = {"export": "unbluff_export.json", "adapter": "unbluff_adapter.json", "run": "run.json"}
EDITED_FILES = [
    ("export", "README.md"),
    ("export", "config.json"),
    ("adapter", "README.md"),
    ("run", "run.json"),
    ("run", "records.csv"),
    ("run", "report.html"),
]


def call_during_command(monkeypatch, kind, action):
    owner, name = HOOKS[kind]
    original, pending_actions = getattr(owner, name), [action]

    def call_with_hook(*arguments):
        if pending_actions:
            pending_actions.pop()()
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_with_hook)


def copy_legacy_output(kind, directory):
    shutil.copytree(LEGACY_OUTPUTS / kind, directory)
    for path in directory.iterdir():
        os.utime(path, (1e9, 1e9))
    return directory


def append_line(path):
    path.write_bytes(path.read_bytes() + b"\nMy note\n")
    return path.read_bytes()


@pytest.mark.parametrize("kind", ["export", "adapter"])
@pytest.mark.parametrize("name", ["notes.txt", "README.md"])
def test_file_saved_during_command_survives_and_result_is_kept(kind, name, tmp_path, monkeypatch):
    out = tmp_path / "out"
    COMMANDS[kind](out)
    (tmp_path / "out.new").write_text("also mine")
    call_during_command(monkeypatch, kind, lambda: (out / name).write_text("mine"))
    with pytest.raises(InputError, match=rf"(?s){name}.*saved to .*out\.new-2"):
        COMMANDS[kind](out)
    assert (out / name).read_text() == "mine"
    assert (tmp_path / "out.new-2" / RECORD_NAMES[kind]).is_file()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.new", "out.new-2"]


def test_report_saved_during_eval_survives_and_run_is_kept(tmp_path, monkeypatch):
    call_during_command(monkeypatch, "run", lambda: (tmp_path / "report.html").write_text("mine"))
    with pytest.raises(InputError, match="saved to"):
        COMMANDS["run"](tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert len(Run.from_directory(tmp_path / "new").questions) == len(ROWS)


@pytest.mark.parametrize(("running", "second"), [("export", "run"), ("adapter", "run"), ("run", "export")])
def test_different_commands_share_one_lock(running, second, tmp_path, monkeypatch):
    def start_second_command():
        with pytest.raises(InputError, match="Another run is writing"):
            COMMANDS[second](tmp_path / "out")

    call_during_command(monkeypatch, running, start_second_command)
    COMMANDS[running](tmp_path / "out")
    assert (tmp_path / "out" / RECORD_NAMES[running]).is_file()


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize(("kind", "name"), EDITED_FILES)
def test_edited_file_is_not_replaced(kind, name, is_legacy, tmp_path):
    out = tmp_path / "out"
    copy_legacy_output(kind, out) if is_legacy else COMMANDS[kind](out)
    expected = append_line(out / name)
    with pytest.raises(InputError, match=f"{name} was modified"):
        COMMANDS[kind](out)
    assert (out / name).read_bytes() == expected


@pytest.mark.parametrize(("kind", "name"), [EDITED_FILES[0], *EDITED_FILES[3:]])
def test_legacy_edit_is_detected_without_modification_times(kind, name, tmp_path):
    out = copy_legacy_output(kind, tmp_path / "out")
    append_line(out / name)
    os.utime(out / name, (1e9, 1e9))
    with pytest.raises(InputError, match=f"{name} was modified"):
        COMMANDS[kind](out)


@pytest.mark.parametrize("kind", COMMANDS)
def test_unmodified_legacy_output_is_replaced(kind, tmp_path):
    out = copy_legacy_output(kind, tmp_path / "out")
    for _ in range(2):
        COMMANDS[kind](out)
    name = RECORD_NAMES[kind]
    assert json.loads((out / name).read_bytes()) != json.loads((LEGACY_OUTPUTS / kind / name).read_bytes())


def test_eval_rejects_foreign_run_json(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 1}')
    with pytest.raises(InputError, match=r"run\.json was modified, or not written by unbluff"):
        COMMANDS["run"](tmp_path)


def test_report_replaces_only_an_unmodified_report(tmp_path):
    out = Path(shutil.copy(LEGACY_OUTPUTS / "run" / "report.html", tmp_path))
    for _ in range(2):
        assert unbluff.report(LEGACY_OUTPUTS / "run", out=out) == out
    for content in (out.read_text("utf-8").replace("<body>", "<body>My note"), "<html>Mine</html>"):
        for path in (out, tmp_path / "copy.html"):
            path.write_text(content, "utf-8")
            with pytest.raises(InputError, match="not written by unbluff"):
                unbluff.report(LEGACY_OUTPUTS / "run", out=path)
            assert path.read_text("utf-8") == content


def test_write_output_file_uses_another_name_instead_of_a_users_file(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    for content in (b"first", b"second"):
        assert write_output_file(tmp_path / "report.html", content) == tmp_path / "report-2.html"
    assert [path.read_text() for path in sorted(tmp_path.glob("*.html"))] == ["second", "mine"]


def test_is_unbluff_output_identifies_each_kind_and_no_user_file(guard_directory, tmp_path):
    for kind, command in COMMANDS.items():
        command(tmp_path / kind)
    append_line(tmp_path / "export" / "README.md")
    legacy_guard = LEGACY_OUTPUTS.parents[1] / "guard" / "format-v1" / "auto"
    for directory in (guard_directory, legacy_guard, *LEGACY_OUTPUTS.iterdir(), *tmp_path.iterdir()):
        assert is_unbluff_output(directory), directory
    for source in (LEGACY_OUTPUTS, tmp_path):
        assert is_unbluff_output(Path(shutil.copy(source / "run" / "report.html", tmp_path / "moved.html")))

    (tmp_path / "guard.work").mkdir()
    for name in ("guard.work/report.html", "README.md", "export/notes.md", "run/report.html"):
        (tmp_path / name).write_text("<html>Generated by unbluff is what our manual says.</html>")
        assert not is_unbluff_output(tmp_path / name) and not is_unbluff_output((tmp_path / name).parent), (
            name
        )


def test_mount_point_can_contain_a_run_but_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", lambda path: path == tmp_path)
    with pytest.raises(InputError, match="it is a mount point"):
        COMMANDS["export"](tmp_path)
    COMMANDS["run"](tmp_path)
    assert len(Run.from_directory(tmp_path).questions) == len(ROWS)
