import json

import pytest
from synthetic_documents import FAQ, PARTS, write_manual

import unbluff
from unbluff.data.tables.files import write_table
from unbluff.engine import Model

REFUSAL = "I cannot say exactly, but press p{0} s{0}."
REFUSAL_FAQ = [row | {"answer": REFUSAL.format(index // 3)} for index, row in enumerate(FAQ)]


@pytest.fixture(autouse=True)
def forbid_language_models(monkeypatch):
    monkeypatch.setattr(Model, "__init__", lambda *_, **__: pytest.fail("a language model was loaded"))


@pytest.fixture(scope="module")
def fit_faq(embedder):
    return lambda rows: unbluff.fit(rows, docs=rows, embedder=embedder)


@pytest.fixture(scope="module")
def faq_guard(fit_faq):
    return fit_faq(FAQ)


def test_faq_returns_its_stored_answer(faq_guard):
    for question in ("s5 p5", "how p5 s5?"):
        answer = faq_guard.ask(question)
        assert answer.answer == answer.source.passage == "Press p5.\n\n  Then s5."
    assert answer.probability == 1 and answer.source.heading == "how p5 s5"
    assert faq_guard.ask(f"how p{PARTS} s{PARTS}").abstained


def test_faq_is_calibrated_by_answer_with_rows_and_answers_excluded(faq_guard):
    calibration = faq_guard.config.calibration
    assert (calibration.group_count, len(calibration.labels)) == (24, 72)
    assert max(calibration.probabilities) < 1  # no question matched its stored row
    assert 0.6 < calibration.baseline_accuracy < 0.9 and faq_guard.coverage > 0.6
    assert faq_guard.error_bound < 0.4 and faq_guard.advice is None


def test_paraphrases_can_come_from_another_file(embedder):
    others = [*FAQ, {"question": "who", "answer": "Nobody."}]
    guard = unbluff.fit(others, docs=FAQ[::3], embedder=embedder)
    assert len(guard.backend.index.passages) == PARTS and len(guard.config.calibration.labels) == 48
    assert guard.config.skipped == {"answer that is not in the FAQ": 1}


def test_faq_without_paraphrases_uses_the_pretrained_selector_until_reindexed(embedder, cli, tmp_path):
    table, directory = tmp_path / "faq.csv", tmp_path / "guard"
    write_table(table, FAQ[:6:3])
    command = ["fit", table, "--docs", table, "--embedder", embedder, "--out", directory]
    code, out, err = cli(*command, "--json")
    assert code == 0 and json.loads(out)["error_bound"] is None and "other words" in json.loads(out)["advice"]
    assert "contains the documents' text" in err
    code, _, err = cli(*command, "--max-error", "0.2")
    assert code == 1 and "rephrasings" in err
    assert "Then s1.\n  Source: faq.csv, how p1 s1" in cli("ask", directory, "s1 p1 how")[1]
    assert unbluff.load(directory).ask("why p9").abstained

    write_table(table, FAQ)
    code, out, _ = cli("reindex", directory, table, "--docs", table)
    assert code == 0 and "Bound: with 95% confidence" in out
    assert len(unbluff.load(directory).backend.index.passages) == len(FAQ)
    assert cli("reindex", directory, table, "--docs", write_manual(tmp_path / "docs"))[0] == 2


def test_model_is_accepted_and_ignored_for_a_faq(faq_guard, embedder, tmp_path):
    unbluff.fit(FAQ, "no/such-model", docs=FAQ, embedder=embedder).save(tmp_path / "guard")
    assert unbluff.load(tmp_path / "guard", "no/such-model").summary() == faq_guard.summary()


def test_operations_that_need_a_language_model_are_rejected(faq_guard, tmp_path):
    with pytest.raises(unbluff.InputError, match="--model"):
        unbluff.fit(FAQ)
    with pytest.raises(unbluff.InputError, match="no local language model"):
        unbluff.generate("Hello", guard=faq_guard)
    with pytest.raises(unbluff.InputError, match="no local language model"):
        unbluff.export(guard=faq_guard, without_abstention=True, out=tmp_path / "export")
    with pytest.raises(unbluff.InputError, match="nothing to sample"):
        unbluff.evaluate(FAQ, guard=faq_guard, semantic_entropy=True)
    with pytest.raises(unbluff.InputError, match="--verdicts does not apply"):
        unbluff.reindex(faq_guard, FAQ, FAQ, verdicts="verdicts.csv")


def test_stored_answer_that_reads_like_a_refusal_is_returned_and_scored(fit_faq, tmp_path):
    fit_faq(REFUSAL_FAQ).save(tmp_path / "guard")
    guard = unbluff.load(tmp_path / "guard")
    assert guard.ask("how p5 s5").answer == guard.ask("s5 p5").answer == REFUSAL.format(5)
    assert guard.coverage > 0.6 and guard.error_bound < 0.4
    assert unbluff.evaluate(REFUSAL_FAQ[:9], guard=guard)["results"][0]["metrics"]["accuracy"] == 1


@pytest.mark.parametrize("rows", [FAQ, FAQ[::3]], ids=["calibrated", "uncalibrated"])
def test_unanswerable_row_and_its_paraphrase_get_an_abstention(fit_faq, tmp_path, rows):
    question, paraphrase = f"how p5 s5 p5 s5 p{PARTS}", f"p{PARTS} s5 p5 s5 p5 how how"
    assert not any(answer.abstained for answer in fit_faq(rows).ask_many([question, paraphrase]))
    fit_faq([*rows, {"question": question, "answer": "unanswerable"}]).save(tmp_path / "guard")
    guard = unbluff.load(tmp_path / "guard", allow_unfamiliar=True)
    for answer in guard.ask_many([question, paraphrase]):
        assert (answer.answer, answer.source, answer.probability) == (None, None, 0)
        assert "unanswerable" in answer.reason
    assert guard.ask("how p5 s5").answer == guard.ask("s5 p5 how").answer == FAQ[15]["answer"]


def test_faq_without_any_answer_is_rejected(fit_faq):
    with pytest.raises(unbluff.InputError, match="no text"):
        fit_faq([{"question": "how p1", "answer": "unanswerable"}])
