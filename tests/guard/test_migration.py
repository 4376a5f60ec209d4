"""Guards that format version 1 stored. Never regenerate the fixtures: they represent what users have."""

import json
from pathlib import Path

import pytest
import tiny

import unbluff
from unbluff.engine import load_model
from unbluff.guard.migration import migrate_spec
from unbluff.methods import MethodPipeline
from unbluff.methods.spec import format_spec, parse_spec

FIXTURES = Path(__file__).parent / "format-v1"
EXPECTED = json.loads((FIXTURES / "toy-answers.json").read_text())


@pytest.fixture(autouse=True)
def change_directory(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # the stored path of the embedder is relative


def assert_decides_as_recorded(guard, name):
    for expected in EXPECTED[name]["answers"]:
        answer = guard.ask(expected["question"], expected["context"]).model_dump(mode="json")
        for key in ("answer", "abstained", "reason", "source"):
            assert answer.get(key) == expected.get(key)
        assert answer["probability"] == pytest.approx(expected["probability"], abs=1e-4)
        assert answer["candidates"] == [pytest.approx(each, abs=1e-4) for each in expected["candidates"]]
    expected_summary = EXPECTED[name]["summary"] | ({"model": None} if name.startswith("faq") else {})
    assert {key: json.loads(json.dumps(guard.summary()))[key] for key in expected_summary} == expected_summary


@pytest.mark.parametrize("name", EXPECTED)
def test_version_1_guard_decides_as_before_and_after_saving_as_version_2(name, tmp_path):
    model = None if name.startswith("faq") else "toy-model"
    guard = unbluff.load(name, model, dtype="float32")
    assert_decides_as_recorded(guard, name)
    guard.save(tmp_path / "guard")
    assert json.loads((tmp_path / "guard/guard.json").read_text())["version"] == 2
    assert json.loads((tmp_path / "guard/profile.json").read_text())["guard"]["default_threshold"] == 0.5
    assert_decides_as_recorded(unbluff.load(tmp_path / "guard", model, dtype="float32"), name)


@pytest.mark.parametrize("recipe", ["auto", "lito"])
def test_version_1_guard_of_each_recipe_decides_as_before(recipe):
    guard = unbluff.load(recipe, "model", dtype="float32")
    for expected in json.loads((FIXTURES / "answers.json").read_text())[recipe]:
        answer = guard.ask(expected["question"])
        assert (answer.answer, answer.reason) == (expected["answer"], expected["reason"])
        assert answer.probability == pytest.approx(expected["probability"], abs=2e-3)
    assert not guard.backend.config.allow_truncated


def test_version_1_faq_still_withholds_an_answer_that_reads_like_a_refusal():
    answer = unbluff.load("faq").ask("how p3 s3")
    assert answer.abstained and (answer.candidates[0].text[:12], answer.candidates[0].probability) == (
        "I cannot say",
        0,
    )


def test_version_1_guard_with_documents_can_be_reindexed():
    guard = unbluff.load("documents", "toy-model", dtype="float32")
    rows = [
        {"question": f"{word} p{i}?", "answer": [f"s{i}", *"wxyz"]}
        for i in range(40)
        for word in ("size", "cost")
    ]
    passages = [{"heading": f"Part p{i}", "passage": f"It is s{i}."} for i in range(40)]
    reindexed = unbluff.reindex(guard, rows, passages)
    assert reindexed.config.calibration.group_count == guard.config.calibration.group_count
    assert reindexed.backend.question_hashes.training == guard.backend.question_hashes.training


def test_report_reads_every_version_1_guard(tmp_path):
    page = unbluff.report(*EXPECTED, "auto", "lito", out=tmp_path / "report.html").read_text()
    assert f"The guard answers {EXPECTED['faq']['summary']['coverage']:.0%}" in page


def test_migration_leaves_current_specs_unchanged():
    for spec in ("base", "pli+iti+icd", "pli(at=1, layer_settings=nearest)+icd(adapter=weak)"):
        current = format_spec(parse_spec(spec), include_defaults=True)
        assert migrate_spec(current) == current


@pytest.mark.parametrize("positions", ["null", "[2]"])
def test_migrated_pli_keeps_its_position_and_the_lower_settings(positions):
    spec = migrate_spec(f"pli(at={positions}, blend=slerp, ratio=null, k=4.0, c=0.375)")
    model = load_model((tiny.create_network("smollm3", num_key_value_heads=2), tiny.create_tokenizer()))
    pipeline = MethodPipeline.from_spec(model, spec)
    assert pipeline.edit.at == (2,)
    assert [bool(block.self_attn.use_rope) for block in pipeline.model.layers] == [True] * 4 + [False]
    assert "layer_settings=lower" in unbluff.load("auto", "model").backend.get_state().config["method"]


def test_migration_removes_empty_options():
    empty_pli = "pli(at=[], blend=slerp, ratio=null, k=4.0, c=0.375)"
    empty_icd = 'icd(rho=null, raw=false, penalty=1.0, adapter="", prompt="", beta=1.0)'
    assert migrate_spec(empty_pli) == "base"
    assert parse_spec(migrate_spec(f"{empty_pli}+{empty_icd}")) == parse_spec("icd")
