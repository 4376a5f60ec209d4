import json

import pytest
import tiny
from tokenizers import processors
from transformers import AutoTokenizer

from unbluff.data.rows import Row
from unbluff.errors import InputError
from unbluff.methods.prompts import Prompt, fill_template, tokenize_pair

PROMPT = Prompt.from_examples([Row("One?", ("1",), "Passage one.")])


@pytest.fixture(scope="module")
def real_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_text_layout_and_literal_braces():
    assert PROMPT.render_text(tiny.create_tokenizer(), "Two {x}?", "Passage two.").endswith(
        "examples.\n\nPassage: Passage one.\nQ: One?\nA: 1\n\nPassage: Passage two.\nQ: Two {x}?\nA:"
    )
    assert (
        fill_template("{question.__class__} {question}", question="{answer}", answer="no")
        == "{question.__class__} {answer}"
    )


@pytest.mark.parametrize("chat", [False, True])
def test_start_token_occurs_once(chat):
    tokenizer = tiny.create_tokenizer(chat=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    ids = Prompt(chat=chat).encode_question(tokenizer, "Is <s> or <end> a token?")
    assert ids[0] == 256 and ids.count(256) == 1
    assert ids.count(258) == chat


@pytest.mark.parametrize(("chat", "expected"), [(False, " New York\n"), (True, "New York<|im_end|>")])
def test_training_and_inference_use_same_prompt_tokens(real_tokenizer, chat, expected):
    prompt = PROMPT.model_copy(update={"chat": chat})
    ids, answer = prompt.encode_answer(real_tokenizer, "Where?", None, "New York", append_end_token=True)
    assert ids == prompt.encode_question(real_tokenizer, "Where?")
    assert real_tokenizer.decode(answer) == expected


@pytest.mark.parametrize(("context", "answer"), [("A: ", "Paris"), ("A:", " Paris"), ("A: Par", "is")])
def test_token_spanning_boundary_belongs_to_answer(real_tokenizer, context, answer):
    assert [real_tokenizer.decode(ids) for ids in tokenize_pair(real_tokenizer, context, answer)] == [
        "A:",
        " Paris",
    ]


@pytest.mark.parametrize(
    "template",
    ["<think>{% if enable_thinking is false %}</think>{% endif %}", "{{ messages[0].content }}<think>\n"],
)
def test_reasoning_block_is_closed(template):
    tokenizer = tiny.create_tokenizer()
    tokenizer.chat_template = template
    assert Prompt(chat=True).render_text(tokenizer, "Why?").strip().endswith("</think>")


def test_prompt_file_selects_examples_by_dataset(tmp_path):
    file = tmp_path / "prompt.json"
    file.write_text(
        json.dumps({"origin": "a test", "examples": {"sciq": [{"question": "One?", "answer": "1"}]}})
    )
    assert Prompt.from_file(file, "sciq").examples[0].answer == "1"
    with pytest.raises(InputError, match="not for nq"):
        Prompt.from_file(file, "nq")
    with pytest.raises(InputError, match="no chat template"):
        Prompt(chat=True).encode_question(tiny.create_tokenizer(), "Why?")


def test_chat_template_gets_the_recorded_date():
    tokenizer = tiny.create_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y %H:%M') }} {{ messages[0].content }}"
    prompt = Prompt(chat=True, query_template="{question}")
    assert prompt.render_text(tokenizer, "Why?") == "01 Jan 2026 00:00 Why?"
    stored = json.loads(prompt.model_dump_json())
    assert stored["date"] == "2026-01-01"
    assert (
        Prompt(**stored | {"date": "2024-07-26"}).render_text(tokenizer, "Why?") == "26 Jul 2024 00:00 Why?"
    )


@pytest.mark.parametrize("system_branch", ["{{ raise_exception('System role not supported') }}", ""])
def test_system_text_joins_user_turn_if_template_has_no_system_role(system_branch):
    tokenizer = tiny.create_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + system_branch + "{% else %}"
        "[{{ m.content }}]{% endif %}{% endfor %}"
    )
    prompt = Prompt(chat=True, query_template="{question}", system="Be wrong.")
    assert prompt.render_text(tokenizer, "Why?") == "[Be wrong.\n\nWhy?]"
