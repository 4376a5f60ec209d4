import json
import shutil
from pathlib import Path

import pytest
import tiny
from toy import read_records

import unbluff
from unbluff.guard.storage import write_guard


@pytest.fixture
def guard_copy(guard_directory, tmp_path):
    return Path(shutil.copytree(guard_directory, tmp_path / "moved"))


def test_moved_guard_returns_the_same_answers(toy, guard, guard_copy):
    questions = [row["question"] for row in read_records(toy.test)]
    loaded = unbluff.load(guard_copy, dtype="float32")
    assert loaded.summary() == guard.summary()
    for before, after in zip(guard.ask_many(questions), loaded.ask_many(questions)):
        assert (before.answer, before.probability) == (
            after.answer,
            pytest.approx(after.probability, abs=1e-3),
        )
    assert {path.suffix for path in guard_copy.iterdir()} == {".json", ".safetensors"}


def test_load_applies_max_error_without_refitting(guard, guard_copy):
    relaxed_guard = unbluff.load(guard_copy, max_error=0.9)
    assert relaxed_guard.coverage > guard.coverage and guard.error_bound < relaxed_guard.error_bound <= 0.9
    with pytest.raises(unbluff.OutOfReachError):
        unbluff.load(guard_copy, max_error=0.001)
    with pytest.raises(unbluff.InputError, match=r"such as 0\.2"):
        unbluff.load(guard_copy, max_error=20)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def replace_with_link(path):
    path.symlink_to(path.rename(path.parent.parent / "outside"))


def set_future_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))


@pytest.mark.parametrize(
    ("damage", "file", "cause"),
    [
        (truncate_file, "tensors.safetensors", "tensors.safetensors is damaged"),
        (truncate_file, "profile.json", "profile.json is damaged"),
        (truncate_file, "guard.json", "damaged"),
        (Path.unlink, "profile.json", "profile.json is missing"),
        (Path.unlink, "guard.json", "not a guard"),
        (replace_with_link, "profile.json", "link"),
        (set_future_version, "guard.json", "version 99"),
    ],
)
def test_load_error_names_the_damaged_file(guard_copy, damage, file, cause):
    damage(guard_copy / file)
    with pytest.raises(unbluff.InputError, match=cause):
        unbluff.load(guard_copy)


@pytest.mark.parametrize("method", ['icd(prompt="{}")', 'icd(adapter="{}")', 'cd(amateur="{}")'])
def test_stored_method_cannot_read_an_external_path(guard, toy, tmp_path, method):
    secret = tmp_path / "secret.json"
    secret.write_text('{"weak_system": "secret"}')
    spec = method.format(toy.model if "amateur" in method else secret)
    stored = guard.to_stored()
    stored.backend_state.config["method"] = spec
    write_guard(stored, tmp_path / "guard")
    with pytest.raises(unbluff.InputError, match="lacks the tensors"):
        unbluff.load(tmp_path / "guard")


def test_float16_preserves_the_decisions(guard, toy, guard_directory):
    questions = [row["question"] for row in read_records(toy.test)]
    pairs = zip(guard.ask_many(questions), unbluff.load(guard_directory, dtype="float16").ask_many(questions))
    assert sum(a.answer == b.answer for a, b in pairs) >= 0.97 * len(questions)


def test_different_model_is_rejected(guard_copy):
    with pytest.raises(unbluff.InputError, match="for another model"):
        unbluff.load(
            guard_copy, tiny.create_network(num_hidden_layers=2), tokenizer=tiny.create_tokenizer(chat=True)
        )


def test_save_overwrites_only_a_guard(guard, guard_copy, tmp_path):
    guard.save(guard_copy)
    (guard_copy / "notes.txt").write_text("mine")
    (tmp_path / "file").write_text("mine")
    for path in (guard_copy, tmp_path / "file", tmp_path):
        with pytest.raises(unbluff.InputError, match="other than a guard"):
            guard.save(path)
    assert (guard_copy / "notes.txt").read_text() == (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_failed_save_preserves_the_previous_guard(guard, guard_copy, monkeypatch, fault):
    before = {path.name: path.read_bytes() for path in guard_copy.iterdir()}

    def raise_fault(path, content):
        raise fault

    monkeypatch.setattr(Path, "write_bytes", raise_fault)
    with pytest.raises(type(fault)):
        guard.with_max_error(0.9).save(guard_copy)
    assert {path.name: path.read_bytes() for path in guard_copy.iterdir()} == before
    assert list(guard_copy.parent.iterdir()) == [guard_copy]
