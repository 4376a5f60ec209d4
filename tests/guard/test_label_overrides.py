import json

import pytest
from toy import read_records

from unbluff.data.judge.base import MatchJudge
from unbluff.data.judge.cache_key import get_verdict_cache_key
from unbluff.data.rows import Row
from unbluff.data.tables.files import read_table, write_table
from unbluff.guard.label_overrides import OverridableJudge
from unbluff.jobs.executor import hash_values

PAIRS = [(Row(f"Question {index}?", ("old",)), "new") for index in range(4)]


class FailingJudge(MatchJudge):
    def __init__(self, success_count=None):
        self.success_count, self.judged_pairs = success_count, []

    def stream_verdicts(self, pairs):
        for pair in reversed(pairs):
            if len(self.judged_pairs) == self.success_count:
                raise ConnectionError
            self.judged_pairs.append(pair)
            yield pair, pair == PAIRS[3]


def write_verdict_table(directory, pairs, corrections=None):
    judge = OverridableJudge(MatchJudge(), directory, corrections)
    judge.verdicts(pairs)
    return judge.write_verdict_table(directory)


@pytest.mark.parametrize("has_id_suffix", [True, False])
def test_only_edited_rows_override_the_judge(tmp_path, has_id_suffix):
    rows = read_table(write_verdict_table(tmp_path, PAIRS), unescape=True)
    rows[0]["verdict"] = "right"
    if not has_id_suffix:
        rows = [row | {"id": row["id"].partition("-")[0]} for row in rows]
    write_table(tmp_path / "edited.csv", rows)
    corrected_gold = (Row(PAIRS[1][0].question, ("new",)), "new")
    judge = OverridableJudge(MatchJudge(), tmp_path, tmp_path / "edited.csv")
    assert judge.verdicts([PAIRS[0], corrected_gold, PAIRS[2]]) == [True, True, False]
    assert len(judge.overridden_ids) == 1


def test_unedited_rows_do_not_override_another_judge(tmp_path):
    judge = OverridableJudge(FailingJudge(), None, write_verdict_table(tmp_path, PAIRS))
    assert judge.verdicts(PAIRS) == [False, False, False, True]


def test_edits_carry_over_to_the_next_table(tmp_path):
    first_table = write_verdict_table(tmp_path, PAIRS)
    first_row, *other_rows = read_table(first_table, unescape=True)
    write_table(first_table, [first_row | {"verdict": "right"}, *other_rows])
    edited_content = first_table.read_bytes()
    second_table = write_verdict_table(tmp_path, PAIRS, first_table)
    assert OverridableJudge(MatchJudge(), None, second_table).verdicts(PAIRS) == [True, False, False, False]
    write_verdict_table(tmp_path, PAIRS)
    assert first_table.read_bytes() == edited_content


def test_fit_with_an_unedited_table_uses_corrected_gold_answers(toy, tmp_path):
    rows = read_records(toy.train)[:60]
    toy.fit_guard(rows, method="base", work=tmp_path)
    (table,) = tmp_path.glob("verdicts-*.csv")
    corrected_rows = [row | {"answer": list("wxyz")} for row in rows]
    assert toy.fit_guard(corrected_rows, method="base", verdicts=table).summary()["model_accuracy"] == 1


def test_verdicts_before_a_failure_are_not_requested_again(tmp_path):
    with pytest.raises(ConnectionError):
        OverridableJudge(FailingJudge(success_count=2), tmp_path, None).verdicts(PAIRS)
    (journal,) = tmp_path.glob(".verdicts-*")
    journal.write_bytes(journal.read_bytes() + b"\n0a1")  # an entry that a crash truncated
    for expected_pairs in ([PAIRS[1], PAIRS[0]], []):
        judge = FailingJudge()
        assert OverridableJudge(judge, tmp_path, None).verdicts(PAIRS) == [False, False, False, True]
        assert judge.judged_pairs == expected_pairs


def test_cached_verdicts_are_recomputed_when_the_judge_code_changes(tmp_path):
    class LenientJudge(MatchJudge):
        def _judge_pairs(self, pairs):
            return [True] * len(pairs)

    assert not any(OverridableJudge(MatchJudge(), tmp_path, None).verdicts(PAIRS))
    assert all(OverridableJudge(LenientJudge(), tmp_path, None).verdicts(PAIRS))


def test_json_cache_of_an_earlier_release_is_reused(tmp_path):
    judge = FailingJudge(success_count=0)
    path = tmp_path / f".verdicts-{get_verdict_cache_key(judge)}.json"
    path.write_text(json.dumps({hash_values(pair): True for pair in PAIRS}))
    assert all(OverridableJudge(judge, tmp_path, None).verdicts(PAIRS))


def test_edit_to_a_table_without_a_manifest_is_detected(tmp_path):
    from unbluff.guard.label_overrides import is_unedited_table

    rows = [
        {
            "verdict": "wrong",
            "question": "No-break\xa0space?",
            "answer": "-5\rx",
            "expected": "=1",
            "id": "v1",
        }
    ]
    path = tmp_path / f"verdicts-{hash_values(rows)[:6]}.csv"
    write_table(path, rows)
    assert is_unedited_table(path)
    for content in (path.read_bytes().replace(b"wrong", b"right"), b"", b"\xff"):
        path.write_bytes(content)
        assert not is_unedited_table(path)
