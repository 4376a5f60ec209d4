"""Stop strings, reasoning and detokenization."""

from dataclasses import replace

import pytest
import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import unbluff
from unbluff.data.rows import Row
from unbluff.engine import Engine, Model, Request, load_model
from unbluff.methods import MethodPipeline, Query
from unbluff.methods.prompts import Prompt


def script_output(monkeypatch, tokens):
    """Make every model generate `tokens`, one for each step."""
    script = iter(tokens)
    one_hot = 9 * torch.eye(tiny.VOCABULARY)
    monkeypatch.setattr(Model, "compute_logits", lambda _, states: one_hot[[next(script)] * len(states)])


def generate_answer(monkeypatch, text, prompt, tokenizer=None):
    model = load_model((tiny.create_network(), tokenizer or tiny.create_tokenizer()))
    script_output(monkeypatch, model.tokenizer.encode(text))
    stack = MethodPipeline.from_spec(model, "base")
    return next(
        stack.engine.run_tasks([stack.generate_answer(Query(prompt, "Why?"), speculate=False, exits=(2,))])
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" See the FAQ: page 2\nQ:", " See the FAQ: page 2"),
        (" Press Q: it quits\n", " Press Q: it quits"),
        ("\n\nQ: Next?\n", "\n"),
        ("<think>\nMaybe Rome.\nQ: no\n</think>\n\nParis\nQ:", "\n\nParis"),
        (" [THINK]Rome?\n[/THINK]Paris</s>", "Paris"),
        (" a <b> c [d]\n", " a <b> c [d]"),
    ],
)
def test_answer_is_returned_whole_and_without_reasoning(monkeypatch, text, expected):
    result = generate_answer(monkeypatch, text, Prompt.from_examples([Row("One?", ("1",))]))
    assert (result.text, result.stopped) == (expected, True)
    assert tiny.create_tokenizer().decode(result.tokens[: result.length]) == expected.rstrip()
    assert len(result.scores) == len(result.exits) == len(result.tokens)


def test_stop_string_of_stored_prompt_matches_only_at_word_start(monkeypatch):
    assert generate_answer(monkeypatch, " The FAQ: p. 2 Q: Next?", Prompt()).text == " The FAQ: p. 2 "


def test_stop_string_may_end_in_multibyte_character(monkeypatch):
    assert generate_answer(monkeypatch, "東京。大阪", Prompt(stop=("。",))).text == "東京"


def test_reasoning_tags_may_be_special_tokens(monkeypatch):
    tokenizer = tiny.create_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    monkeypatch.setattr(tiny, "VOCABULARY", len(tokenizer))
    model = load_model((tiny.create_network(vocab_size=len(tokenizer)), tokenizer))
    script_output(monkeypatch, tokenizer.encode("<think>Rome\n</think>Paris\n"))
    stack = MethodPipeline.from_spec(model, "base")
    assert (
        next(stack.engine.run_tasks([stack.generate_answer(Query(Prompt(), "Why?"), speculate=False)])).text
        == "Paris"
    )


@pytest.mark.parametrize("text", ["<think>x\nyyyyyyyyyyyyyy", "<think>x</s>", "<think>12345</think>"])
def test_guard_abstains_when_reasoning_leaves_no_answer(guard, monkeypatch, text):
    prompt = guard.backend.config.prompt.model_copy(update={"max_new_tokens": 20})
    guard = replace(guard, backend=guard.backend.with_config(prompt=prompt, second_round=()))
    monkeypatch.setattr("unbluff.engine.request_state.propose_draft_tokens", lambda *_: [])
    script_output(monkeypatch, guard.backend.pipeline.model.tokenizer.encode(text))
    answer = guard.ask("bcdf0123?")
    assert answer.abstained and [candidate.text for candidate in answer.candidates] == [""]


def test_generate_keeps_first_space_of_sentencepiece_tokenizer(monkeypatch):
    core = Tokenizer(models.WordLevel({"▁a": 0, "▁": 1, "▁if": 2, "▁return": 3, "</s>": 4}, "▁a"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    model = load_model((tiny.create_network(), tokenizer))
    script_output(monkeypatch, [1, 1, 3, 4])
    assert "if" + unbluff.generate("if", model) == tokenizer.decode([2, 1, 1, 3]) == "if   return"


def test_long_generation_is_not_decoded_after_every_token(monkeypatch):
    _, model = tiny.get_network_and_model()
    lengths, decode = [], model.tokenizer.decode
    monkeypatch.setattr(
        model.tokenizer, "decode", lambda ids, **kw: lengths.append(len(ids)) or decode(ids, **kw)
    )
    script_output(monkeypatch, model.tokenizer.encode("xy" * 50 + "\n"))
    (result,) = Engine([model]).decode_requests([Request([1, 2], max_tokens=200, stop=("\n",))])
    assert result.text == "xy" * 50 and len(lengths) < 10
