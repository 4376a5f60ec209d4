"""Guards whose `local` backend combines several methods."""

import pytest
from toy import read_records

import unbluff


@pytest.mark.parametrize(
    "method", ["pli+learned+dola(exits=1)", "pli+sh2", "pli+icd", "iti+cd(amateur={model})"]
)
def test_saved_guard_restores_its_method_pipeline(toy, tmp_path, method):
    guard = toy.fit_guard(
        read_records(toy.train)[:40], method=method.format(model=toy.model), keep_going=True
    )
    guard.save(tmp_path / "guard")
    loaded = unbluff.load(tmp_path / "guard", dtype="float32")
    assert loaded.backend.pipeline.cache_key[:2] == guard.backend.pipeline.cache_key[:2]
    questions = [row["question"] for row in read_records(toy.test)[:5]]
    for before, after in zip(guard.ask_many(questions), loaded.ask_many(questions)):
        assert [c.text for c in before.candidates] == [c.text for c in after.candidates]
        assert before.probability == pytest.approx(after.probability, abs=1e-3)


def test_eval_scores_an_exported_guard(toy, guard, tmp_path):
    unbluff.export(guard=guard, without_abstention=True, out=tmp_path / "export")
    run = unbluff.evaluate(toy.test, model=tmp_path / "export", prompt=toy.prompt, judge="match")
    assert run["results"][0]["metrics"]["accuracy"] > 0.3
