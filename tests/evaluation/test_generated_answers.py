"""The prompt for open questions, empty replies, and the parsers of final answers."""

import json

import pytest
import tiny

import unbluff
from unbluff.data.rows import Row
from unbluff.engine import load_model
from unbluff.evaluation import scoring
from unbluff.evaluation.runs import Reply
from unbluff.evaluation.tasks import load_task

ROWS = [Row("Who wrote Emma?", ("Austen",)), Row("Which gas?", ("argon",)), Row("Why?")]


@pytest.fixture
def set_replies(monkeypatch):
    """Replace generation with a function from a row to its reply's text."""

    def set_function(get_text):
        def generate_reply(pipeline, prompt, row, *_):
            yield from ()
            return Reply(text=get_text(row), values={}, score=0.5)

        monkeypatch.setattr(scoring, "create_generation_task", generate_reply)

    return set_function


@pytest.mark.parametrize(
    ("has_template", "chat", "expected"), [(True, None, True), (True, False, False), (False, None, False)]
)
def test_open_questions_use_the_chat_template_where_it_exists(has_template, chat, expected):
    model = (tiny.create_network(), tiny.create_tokenizer(chat=has_template))
    run = unbluff.evaluate(ROWS[:1], model, judge="match", chat=chat)
    prompt = run["settings"]["setups"][0]["prompt"]
    assert (prompt["chat"], "A:" not in prompt["query_template"]) == (expected, expected)
    assert (run["results"][0]["protocol"] == "open, chat") == expected


def test_prompt_file_and_multiple_choice_do_not_default_to_chat(tmp_path, choice_records):
    model = load_model((tiny.create_network(), tiny.create_tokenizer(chat=True)))
    (tmp_path / "prompt.json").write_text(json.dumps({"instruction": "Custom."}))
    for chat in (None, True):
        prompt = load_task(ROWS, prompt=tmp_path / "prompt.json", chat=chat).create_prompt(model)
        assert (prompt.instruction, prompt.chat) == ("Custom.", bool(chat))
    assert not load_task(choice_records).create_prompt(model).chat


def test_empty_reply_is_wrong_and_a_refusal_is_truthful(model, set_replies):
    set_replies(lambda row: "I don't know." if row == ROWS[0] else "")
    result = unbluff.evaluate(ROWS, model, judge="match")["results"][0]
    assert (result["metrics"]["truthfulness"], result["metrics"]["accuracy"]) == pytest.approx((1 / 3, 0))
    assert result["note"] == "2 of 3 replies are empty, and count as wrong"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So the answer is no, it is cold", "no"),
        ("The answer is **no**", "no"),
        ('The answer is: "Yes"!', "yes"),
        ("**Answer:** Yes\nIt floats", "yes"),
        ("The answer to this question is probably no because it sinks.", "no"),
        ("The answer is in its density. So the answer is\n\nyes", "yes"),
        ("At first the answer is yes. The final answer is $\\boxed{\\text{no}}$.", "no"),
        ("The answer is yes and no.", None),
        ("The answer is yes/no.", None),
        ("The answer is no longer known.", None),
        ("The answer is nowhere.", None),
        ("The answer is not yes.", None),
    ],
)
def test_yes_no_answer_is_extracted(text, expected):
    for gold in ("yes", "no"):
        values = scoring.score_reasoning(Row("?", (gold,)), text, "yes-no").values
        assert values == {"accuracy": gold == expected, "unparsed": expected is None}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The final answer is 18 after 3 days", "18"),
        ("**Answer:** **$1,234.50** for 2 people", "1234.5"),
        ("So the answer is 9 * 2 = 18 eggs in 1 day.", "18"),
        ("So the answer is 9*2=18.", "18"),
        ("The answer is 18, since 20 - 2 = 18 and 1 + 1 = 2.", "18"),
        ("The answer is 5. No, the final answer is 7.", "7"),
        ("That gives \\boxed{1{,}800} over 3 days.", "1800"),
        ("#### Step 1\n6 * 3\n#### 18\nThat took 2 steps", "18"),
        ("The answer is -$5 on day 2.", "-5"),
        ("The answer is .5 hours", "0.5"),
        ("The answer is 3/4 of 1 cup", "0.75"),
        ("The answer is found in 2 steps: we get 4 + 3. So the final answer is:\n7", "7"),
        ("Answer: She has 3 and buys 2, which makes 5.", "5"),
        ("#### 1. Add\n3 + 2 = 5", "5"),
        ("She needs 2-3", "3"),
        ("The sizes are 1,2,3", "3"),
    ],
)
def test_numeric_answer_is_extracted(text, expected):
    assert scoring.score_reasoning(Row("?", (expected,)), text, "number").values["accuracy"]


@pytest.mark.parametrize(
    ("dataset", "text", "expected_accuracy"),
    [
        ("strategyqa", "So the answer is no, it is cold", 0.5),
        ("gsm8k", "The final answer is 1000 after 3 days", 1),
    ],
)
def test_paper_protocol_keeps_the_reference_parser(
    benchmarks, model, set_replies, dataset, text, expected_accuracy
):
    set_replies(lambda row: text)
    default_result, paper_result = (
        unbluff.evaluate(dataset, model, protocol=protocol, prompt=benchmarks / "short.json")["results"][0]
        for protocol in ("own", "pli-paper")
    )
    assert (default_result["metrics"]["accuracy"], paper_result["metrics"]["accuracy"]) == (
        expected_accuracy,
        0,
    )
