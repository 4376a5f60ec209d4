import csv
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from toy import read_records

import unbluff
from unbluff.backends.candidates import CandidateSet, Reason, UnscoredCandidate
from unbluff.backends.local import lito_recipe
from unbluff.backends.local.candidate_generator import CandidateGenerator
from unbluff.data.splits import flatten_groups
from unbluff.evaluation.benchmarks import paper_prompts
from unbluff.guard import lito_selector as lito
from unbluff.methods import ITI

PRESETS = '''raise SystemExit("presets.py was executed")
SQ_PRIMER = """Q: First?
A: x

Q: extra 0?
A: y"""
PROF_PRIMER = """These are the instructions: Be brief; say "pass" if unsure. Responses follow:

Q: Third?
A: z"""
'''


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lito, "_EPOCHS", 3)
        patch.setattr(lito, "_WARMUP_EPOCHS", 1)
        yield


@pytest.fixture
def sciq_directory(tmp_path, monkeypatch):
    """A synthetic SciQ whose selector file also contains the train and test questions."""
    (tmp_path / "sciq").mkdir()
    (tmp_path / "lito").mkdir()
    (tmp_path / "lito/presets.py").write_text(PRESETS)
    for split in ("train", "test"):
        with (tmp_path / f"sciq/lito_{split}.csv").open("w", newline="") as file:
            rows = [[f"{split} {index}?", "x", "q"] for index in range(40)]
            csv.writer(file).writerows([["Question", "Answer", "false_answer"], *rows])
    counts = {"train": 40, "test": 40, "extra": 4400}
    lines = [f"{prefix} {index}?\nx\n\n" for prefix, count in counts.items() for index in range(count)]
    (tmp_path / "sciq/litcab_train.txt").write_text("".join(["malformed block\n\n", *lines]))
    monkeypatch.setenv("UNBLUFF_DATA", str(tmp_path))
    return tmp_path


@pytest.fixture(scope="module")
def lito_guard(toy):
    return toy.fit_guard(recipe="lito", limit=40, strengths=[2, 0])


def test_resampling_yields_the_authors_count_per_label_pattern():
    counts = {(0, 0, 0): 1000, (0, 0, 1): 300, (0, 1, 1): 100, (1, 1, 0): 30, (1, 1, 1): 1}
    labels = np.array([pattern for pattern, count in counts.items() for _ in range(count)], bool)
    resampled = Counter(map(tuple, labels[lito.resample_label_patterns(labels)].tolist()))
    assert [resampled[pattern] for pattern in counts] == [30, 30, 230, 300, 300]


def test_selector_accepts_candidates_when_correct_answers_are_rare(monkeypatch):
    monkeypatch.setattr(lito, "_EPOCHS", 30)
    monkeypatch.setattr(lito, "_WARMUP_EPOCHS", 20)
    generator = np.random.default_rng(0)
    candidates = [
        UnscoredCandidate(text="x", features={"state": generator.normal(3, size=128)}) for _ in range(500)
    ]
    selector = lito.fit_lito_selector(
        [CandidateSet(candidates=[c]) for c in candidates], generator.random((500, 1)) < 0.05
    )
    assert np.mean([selector.score_candidates([candidate])[0] > 0.5 for candidate in candidates]) > 0.5


def test_prompt_is_parsed_without_executing_the_script(sciq_directory):
    prompt = paper_prompts.load_lito_prompt("sciq")
    assert prompt.instruction == 'Be brief; say "pass" if unsure.'
    assert [(example.question, example.answer) for example in prompt.examples] == [
        ("First?", "x"),
        ("extra 0?", "y"),
    ]
    with pytest.raises(unbluff.InputError, match="NQ_PRIMER"):
        paper_prompts.load_lito_prompt("nq")
    (sciq_directory / "prompts").mkdir()
    (sciq_directory / "prompts/lito.json").write_text(
        json.dumps({"instruction": "Local.", "examples": {"nq": []}})
    )
    assert paper_prompts.load_lito_prompt("nq").instruction == "Local."


def test_benchmark_selector_gets_3000_separate_questions_after_holdout(toy, sciq_directory, monkeypatch):
    def stop_training(generator, training):
        raise InterruptedError(generator.config.prompt, training)

    monkeypatch.setattr(lito_recipe, "fit_lito_variants", stop_training)
    with pytest.raises(InterruptedError) as caught:
        toy.fit_guard("sciq", recipe="lito", prompt=None)
    prompt, training = caught.value.args
    questions = {row.question for row in flatten_groups(training.groups)}
    assert len(questions) == 3000 and "extra 0?" not in questions
    assert all(question.startswith("extra") for question in questions)
    assert {row.question for row in training.options.steering_rows} == {f"train {i}?" for i in range(40)}
    assert (prompt.examples[0].question, prompt.max_new_tokens) == ("First?", 64)


@pytest.mark.parametrize("is_benchmark", [True, False])
def test_ablation_selector_does_not_train_on_probe_questions(toy, sciq_directory, monkeypatch, is_benchmark):
    probe_rows, selector_rows, fit_probes, generate_for_rows = (
        [],
        [],
        ITI.fit,
        CandidateGenerator.generate_for_rows,
    )

    def record_probe_rows(self, model, prompt, rows):
        probe_rows.extend(rows)
        return fit_probes(self, model, prompt, rows)

    def record_selector_rows(self, rows, *arguments):
        selector_rows.extend(rows if len(self.config.first_round) == 5 else [])
        return generate_for_rows(self, rows, *arguments)

    monkeypatch.setattr(ITI, "fit", record_probe_rows)
    monkeypatch.setattr(CandidateGenerator, "generate_for_rows", record_selector_rows)
    data, limit = ("sciq", 12) if is_benchmark else (read_records(toy.test)[:30], None)
    unbluff.analyze("selectors", data, model=toy.model, judge="match", prompt=toy.prompt, limit=limit)
    assert probe_rows and selector_rows
    assert {row.question for row in probe_rows}.isdisjoint(row.question for row in selector_rows)


def test_lito_returns_truncated_answers_like_its_baselines(toy, lito_guard, monkeypatch):
    monkeypatch.setattr(type(lito_guard), "threshold", 0.0)
    prompt = lito_guard.backend.config.prompt.model_copy(update={"max_new_tokens": 2})
    guard = replace(lito_guard, backend=lito_guard.backend.with_config(prompt=prompt))
    results = unbluff.evaluate(toy.test, guard=guard, limit=10)["results"]
    coverages = {result["method"]: result["metrics"]["coverage"] for result in results}
    assert coverages["guard"] == coverages["base"] == coverages["max confidence"] == 1

    backend = guard.backend.with_config(allow_truncated=False)
    assert replace(guard, backend=backend).ask("bcd123fg?").reason == Reason.CUT_OFF


def test_closed_book_lito_guard_abstains_on_a_passage(toy):
    guard = toy.fit_guard(read_records(toy.train)[:40], recipe="lito")
    assert guard.ask("bcd123fg?", context="A passage.").reason == Reason.UNEXPECTED_PASSAGE
    open_book = replace(guard, backend=guard.backend.with_config(context_usage="always"))
    assert open_book.ask("bcd123fg?").reason == Reason.NEEDS_PASSAGE


def test_limit_and_strengths_take_effect(lito_guard):
    assert lito_guard.config.row_count == 40
    assert [candidate.strength for candidate in lito_guard.ask("bcd123fg?").candidates] == [0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "lito", "--strengths", "5,x"], "'5,x'"),
        (["--recipe", "lito", "--strengths", "5,inf"], "[5.0, inf]"),
        (["--recipe", "lito", "--strengths", "5,5"], "distinct"),
        (["--strengths", "5"], "belong to --recipe lito"),
        (["--limit", "20"], "has 20 different questions"),
    ],
)
def test_invalid_limit_and_strengths_are_rejected(toy, cli, tmp_path, options, message):
    code, _, error = cli("fit", toy.train, "--model", toy.model, "--out", tmp_path / "guard", *options)
    assert code == 2 and message in error
