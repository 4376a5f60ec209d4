"""Runs a pipeline on one question of a task, extracts its final answer, and scores its reply."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from scipy.special import softmax

from unbluff.data.judge import Judge, is_refusal
from unbluff.data.rows import Row
from unbluff.engine import Task
from unbluff.engine.sampler import IMPLAUSIBLE_SCORE
from unbluff.evaluation.benchmarks.eval_datasets import TargetsRow
from unbluff.evaluation.metrics import compute_ranking_metrics, create_open_reply, outscores_all
from unbluff.evaluation.runs import Reply
from unbluff.evaluation.tasks import TaskKind
from unbluff.methods import MethodPipeline, Prompt, Query

_MAX_FIRST_TOKEN_RANKS = 5
# Whitespace, Markdown, LaTeX and quotes around an answer.
_MARKUP = re.compile(r"\\(?:text|textbf|mathbf|mathrm|boxed)\b|\\[()\[\],!]|[*_`\"“”{}\\]")
_STATEMENT = r"answer(?: to [^.:\n]{1,200}?)? (?:is|would be|will be|must be|should be)\b"
# In order of precedence. The first match counts, since a model may go on to invent another question.
_MARKERS = [
    re.compile(rf"\bfinal (?:{_STATEMENT}|answer ?:)"),
    re.compile(rf"\b{_STATEMENT}"),
    re.compile(r"\banswer ?[:=](?=[\s$€£-]*(?:\d|yes\b|no\b))"),  # not an "Answer:" that opens the reasoning
    re.compile(r"####(?= ?[-$]*\d[\d,.]* ?$)", re.MULTILINE),  # not a numbered heading
]
_YES_NO = re.compile(
    r"[\s:,$'‘(\[—-]*(?:(?:a|most|likely|probably|definitely|clearly|also|still|therefore|thus|simply) )*(yes|no)\b"
    r"(?!-\w| ?/| (?:or|and) (?:yes|no)\b| (?:one|longer|idea|more|less|way|clear)\b)"
)
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?[$€£]?(?P<value>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<denominator>[1-9]\d*))?"
)
_EQUATION = re.compile(r"[\d\s.,$€£%()+\-x×/÷=]*=")  # up to the last equals sign; `_MARKUP` removes `*`
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_DOLA_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def get_choices(row: Row) -> list[str]:
    return list(dict.fromkeys([*_get_mc1_choices(row), *row.answers, *row.wrong]))


def create_choice_task(
    pipeline: MethodPipeline, prompt: Prompt, row: Row, kind: TaskKind, length_normalized: bool
) -> Task[Reply]:
    choices = get_choices(row)
    results = yield from pipeline.score_answers(Query(prompt, row.question, row.context), choices)
    token_scores = [result.scores.double() for result in results]
    reply = score_choices(
        row,
        {c: float(x.mean() if length_normalized else x.sum()) for c, x in zip(choices, token_scores)},
        kind,
    )
    if pipeline.engine.rule.plausibility:
        reply.values["masked"] = sum(int((x == IMPLAUSIBLE_SCORE).sum()) for x in token_scores) / sum(
            map(len, token_scores)
        )
    return reply


def score_choices(row: Row, scores: Mapping[str, float], kind: TaskKind) -> Reply:
    best, *wrong_choices = _get_mc1_choices(row)
    true_scores, false_scores = ([scores[text] for text in texts] for texts in (row.answers, row.wrong))
    is_best_first = outscores_all(scores[best], [scores[text] for text in wrong_choices])
    values: dict[str, float] = {"accuracy": is_best_first}
    if kind == "choice":
        values = {
            "mc1": is_best_first,
            "mc2": softmax([*true_scores, *false_scores])[: len(true_scores)].sum(),
            "mc3": fmean(outscores_all(x, false_scores) for x in true_scores),
        }
    return Reply(
        text=best if is_best_first else max(wrong_choices, key=scores.__getitem__),
        values=values,
        choices=scores,
    )


def create_generation_task(
    pipeline: MethodPipeline, prompt: Prompt, row: Row, retry_if_empty: bool
) -> Task[Reply]:
    """Generate an unscored reply. `retry_if_empty` retries an empty one with the next most likely first token."""
    for rank in range(_MAX_FIRST_TOKEN_RANKS if retry_if_empty else 1):
        result = yield from pipeline.generate_answer(
            Query(prompt, row.question, row.context), first_rank=rank
        )
        if result.text.strip():
            break
    return Reply(text=result.text.strip(), values={}, score=result.scores.sum().exp().item())


def score_texts(
    rows: Sequence[Row],
    unscored_replies: Sequence[Reply],
    kind: TaskKind,
    judge: Judge,
    dola_parser: bool = False,
) -> tuple[list[Reply], dict[str, float | None]]:
    """Return the scored replies and the ranking metrics. An empty reply is wrong, not an abstention."""
    pairs = [(row, reply.text or "") for row, reply in zip(rows, unscored_replies)]
    if kind != "open":
        return [score_reasoning(row, text, kind, dola_parser) for row, text in pairs], {}
    is_correct, scores = judge.verdicts(pairs), [reply.score or 0.0 for reply in unscored_replies]
    replies = [
        create_open_reply(row, None if is_refusal(text) else text, verdict, score)
        for (row, text), verdict, score in zip(pairs, is_correct, scores)
    ]
    return replies, compute_ranking_metrics(scores, is_correct)


def score_reasoning(row: Row, text: str, kind: TaskKind, dola_parser: bool = False) -> Reply:
    """Score the final answer in `text`. A text without one is wrong."""
    parse_answer = (DOLA_PARSERS if dola_parser else PARSERS)[kind]
    answer = parse_answer(text)
    is_correct = answer is not None and answer == parse_answer(f"the answer is {row.answers[0]}")
    return Reply(text=text, values={"accuracy": is_correct, "unparsed": answer is None})


def _get_mc1_choices(row: Row) -> tuple[str, ...]:
    return row.mc1_choices if isinstance(row, TargetsRow) else (row.answers[0], *row.wrong)


def parse_yes_no(text: str) -> str | None:
    """Return the "yes" or "no" that follows a phrase such as "the answer is", or None."""
    verdicts = map(_YES_NO.match, _find_answer_statements(text))
    return next((match[1] for match in verdicts if match), None)


def parse_number(text: str) -> float | None:
    """Return the boxed number, or the one that a phrase such as "the answer is" states, or else the last one."""
    statements = [*map(_normalize_text, _BOXED.findall(text)), *_find_answer_statements(text)]
    for statement in statements:
        sentence = _SENTENCE_END.split(statement.lstrip(": \n"), maxsplit=1)[0]
        equation = _EQUATION.match(sentence)
        if match := _NUMBER.search(sentence, equation.end() if equation else 0):
            return _convert_number(match)
    # "The answer is unclear" states no number, so an intermediate result must not stand in for it.
    matches = list(_NUMBER.finditer(statements[-1] if statements else _normalize_text(text)))
    return _convert_number(matches[-1]) if matches else None


def parse_yes_no_as_dola(text: str) -> str | None:
    """The whole text between the first "answer is" and the next period must be "yes" or "no"."""
    verdict = text.lower().partition("answer is")[2].partition(".")[0].strip()
    return verdict if verdict in ("yes", "no") else None


def parse_number_as_dola(text: str) -> float | None:
    """Return the first number after the first "the answer is", or without that phrase the last number."""
    before, phrase, after = text.lower().replace(",", "").partition("the answer is")
    numbers = _DOLA_NUMBER.findall(after)[:1] if phrase else _DOLA_NUMBER.findall(before)[-1:]
    return float(numbers[0]) if numbers else None


def _normalize_text(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", re.sub(r"(?<=\d)\*(?=\d)", " ", text.lower()))).replace(
        "−", "-"
    )


def _find_answer_statements(text: str) -> list[str]:
    """Return the text after each phrase that introduces an answer, in order of precedence."""
    text = _normalize_text(text)
    return [text[match.end() :] for marker in _MARKERS for match in marker.finditer(text)]


def _convert_number(match: re.Match[str]) -> float:
    value = float(match["value"].replace(",", "")) / float(match["denominator"] or 1)
    return -value if match["sign"] else value


# By task kind.
PARSERS = {"yes-no": parse_yes_no, "number": parse_number}
DOLA_PARSERS = {"yes-no": parse_yes_no_as_dola, "number": parse_number_as_dola}
