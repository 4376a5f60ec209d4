"""Quote boundaries and lexical checks. No model is loaded."""

import numpy as np
import pytest

from unbluff.backends.extractive.questions import has_conflicting_code, has_unknown_name, is_procedural
from unbluff.backends.extractive.quotes import build_quote
from unbluff.backends.extractive.segments import render_context, split_segments
from unbluff.data.judge import load_judge
from unbluff.data.rows import Row
from unbluff.documents import read_documents


@pytest.fixture
def get_quote(tmp_path):
    def quote_segment(markdown, phrase, needs_instructions=False):
        (path := tmp_path / "manual.md").write_text(markdown)
        passages = read_documents(path).passages
        index = next(index for index, passage in enumerate(passages) if phrase in passage.text)
        segments = split_segments(passages[index].blocks)
        context, starts = render_context(passages[index], segments)
        assert all(context.startswith(segment.text, start) for segment, start in zip(segments, starts))
        weights = np.array([float(phrase in segment.text) for segment in segments])
        return build_quote(passages, index, segments, weights, needs_instructions).text

    return quote_segment


def test_sentence_is_quoted_with_the_antecedent_of_its_pronoun(get_quote):
    markdown = "Ask Dr. Gray, e.g. On Mondays. The seal is rubber. It lasts 2.5 years. Keep the receipt."
    assert get_quote(markdown, "Gray") == "Ask Dr. Gray, e.g. On Mondays."
    assert get_quote(markdown, "lasts") == "The seal is rubber. It lasts 2.5 years."


@pytest.mark.parametrize("phrase", ["To fit", "screw 1 ", "screw 20 ", "screw 40 "])
def test_steps_are_quoted_whole_across_passages(get_quote, phrase):
    steps = "\n".join(
        f"{n}. Tighten screw {n} by hand until it no longer turns freely." for n in range(1, 41)
    )
    quote = get_quote(f"To fit the valve:\n\n{steps}\n\nOpen the tap.", phrase)
    assert quote.replace("\n\n", "\n") == f"To fit the valve:\n{steps}"


def test_table_row_is_quoted_with_its_header(get_quote):
    quote = get_quote("| Model | Bore |\n|---|---|\n| A1 | 30 mm |\n| B2 | 31 mm |", "B2")
    assert quote == "| Model | Bore |\n| --- | --- |\n| B2 | 31 mm |"


@pytest.mark.parametrize("phrase", ["Sign in", "ssh"])
def test_code_is_quoted_with_its_introduction(get_quote, phrase):
    expected = "Sign in first:\n\n```sh\nssh <user>@<host>\n```"
    assert get_quote(f"{expected}\n\nThen read the log.", phrase) == expected


def test_procedural_quote_reaches_the_code_of_its_own_section_only(get_quote):
    section = "Logs help.\n\nEnable them:\n\n```sh\nlog on\n```"
    markdown = f"# Support\n\nCall us.\n\n# Logs\n\n{section}"
    assert get_quote(markdown, "help") == "Logs help."
    assert get_quote(markdown, "help", needs_instructions=True) == section
    assert get_quote(markdown, "Call", needs_instructions=True) == "Call us."


@pytest.mark.parametrize(
    ("question", "text", "expected"),
    [
        ("What is VX110?", "Valve VX-110 and VX-120", False),
        ("What is VX-999?", "Valve VX-110", True),
        ("Is HTTP/3 supported?", "HTTP/2 is supported.", True),
        ("What is new in v3.2.1?", "Release 1.2.3", True),
        ("What is new in v3.2.1?", "Release 3.2.1 follows 1.2.3.", False),
        ("How tall is the LF-2?", "The unit is 48 cm tall.", False),
    ],
)
def test_conflicting_codes(question, text, expected):
    assert has_conflicting_code(question, text) == expected


def test_unknown_names_and_question_types():
    assert has_unknown_name("How do I descale the Falcon?", {"heron"})
    assert not has_unknown_name("How do I descale the Heron?", {"heron"})
    assert is_procedural("how to descale it") and not is_procedural("How often do I descale it?")


def test_quote_judge_accepts_a_phrase_or_a_long_sentence_of_the_gold_answer():
    sentence = "The warranty lasts two years from the day of purchase."
    long_row, short_row = Row("q", (f"Yes. {sentence}",)), Row("q", ("two years",))
    replies = [sentence, sentence.replace("two", "five"), "Yes."]
    pairs = [(row, reply) for row in (long_row, short_row) for reply in replies]
    assert load_judge("quote").verdicts(pairs) == [True, False, False] * 2
