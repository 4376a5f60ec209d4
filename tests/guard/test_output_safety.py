import shutil
from pathlib import Path

import pytest
from toy import read_records

import unbluff
from unbluff.documents import read_documents
from unbluff.guard import fitting

STORED = Path(__file__).parent / "format-v1"


@pytest.fixture
def run_fit(toy, cli):
    options = ["--model", toy.model, "--prompt", toy.prompt, "--judge", "match", "--method", "base"]
    return lambda *arguments: cli("fit", toy.test, *options, *arguments)


def convert_to_crlf(source, target):
    for path in shutil.copytree(source, target).glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    return target


def test_guard_with_crlf_line_endings_loads_and_can_be_replaced(guard, guard_directory, tmp_path):
    directory = convert_to_crlf(guard_directory, tmp_path / "guard")
    assert unbluff.load(directory).summary() == guard.summary()
    guard.save(directory)


@pytest.mark.parametrize("recipe", ["auto", "lito"])
def test_version_1_guard_with_crlf_line_endings_loads(tmp_path, recipe):
    directory = convert_to_crlf(STORED / recipe, tmp_path / "guard")
    expected = unbluff.load(STORED / recipe, STORED / "model").summary()
    assert unbluff.load(directory, STORED / "model").summary() == expected


def test_second_fit_does_not_index_the_output_of_the_first(toy, run_fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sections = [
        f"# About {row['question'].rstrip('?')}\n\nIt is {row['answer']}.\n\n"
        for row in read_records(toy.test)
    ]
    Path("manual.md").write_text("".join(sections))
    for _ in range(2):
        assert run_fit("--docs", ".", "--embedder", "none", "--out", "guard")[0] == 0
    assert {passage.file for passage in unbluff.load("guard").backend.index.passages} == {"manual.md"}

    Path("guard.work").rename("renamed")
    Path("renamed/notes.md").write_text("A note by the user.")
    shutil.copy("renamed/report.html", "copy.html")
    assert {passage.file for passage in read_documents(".").passages} == {"manual.md", "renamed/notes.md"}
    for path in ("copy.html", *Path("renamed").glob("verdicts-*.csv")):
        with pytest.raises(unbluff.InputError, match="written by unbluff"):
            read_documents(path)


def test_fit_keeps_a_users_report_in_the_work_directory(run_fit, tmp_path):
    report = tmp_path / "guard.work/report.html"
    report.parent.mkdir()
    report.write_text("user content")
    code, _, error = run_fit("--out", tmp_path / "guard")
    assert (code, report.read_text()) == (0, "user content")
    assert "report-2.html" in error and "<svg" in report.with_name("report-2.html").read_text()


def test_file_saved_into_the_output_directory_during_fit_survives(run_fit, tmp_path, monkeypatch):
    calibrate, notes = fitting.calibrate_guard, tmp_path / "guard/notes.txt"

    def write_notes_and_calibrate(*arguments):
        notes.parent.mkdir(exist_ok=True)
        notes.write_text("user content")
        return calibrate(*arguments)

    monkeypatch.setattr(fitting, "calibrate_guard", write_notes_and_calibrate)
    code, _, error = run_fit("--out", tmp_path / "guard")
    assert (code, notes.read_text()) == (2, "user content") and "guard.new" in error
    assert unbluff.load(tmp_path / "guard.new").error_bound is not None
