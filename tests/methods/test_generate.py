import json

import literal
import pytest
import reference
import tiny
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import unbluff
from unbluff.cli import app
from unbluff.data.judge import Judge
from unbluff.engine import load_model
from unbluff.errors import InputError
from unbluff.methods import MethodPipeline

ROWS = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "wrong": "x"} for n in range(40)]


@pytest.mark.parametrize(("chat", "text"), [(None, "<s>[user]\nHi<end>[assistant]\n"), (False, "Hi")])
def test_base_method_matches_transformers_generation(chat, text):
    network, tokenizer = tiny.get_network_and_model()[0], tiny.create_tokenizer(chat=True)
    expected = tokenizer.decode(
        reference.decode_greedily(network, tokenizer.encode(text), 6), skip_special_tokens=True
    )
    options = {"model": network, "tokenizer": tokenizer, "max_new_tokens": 6, "chat": chat}
    assert unbluff.generate("Hi", **options) == expected
    assert unbluff.generate(["Other", "Hi"], **options)[1] == expected
    assert unbluff.generate([], **options) == []


def test_sample_depends_on_seed_and_not_on_batch():
    def sample_texts(prompts, seed):
        return unbluff.generate(
            prompts, tiny.get_network_and_model()[1], "pli+dola", max_new_tokens=10, temperature=1, seed=seed
        )

    _, first, repeated = sample_texts(["Other", "Hi", "Hi"], 3)
    assert first == sample_texts("Hi", 3) != sample_texts("Hi", 7)
    assert repeated != first


@pytest.mark.parametrize("chat", [True, False])
def test_sh2_adds_no_label_to_a_free_text_prompt(chat, monkeypatch):
    model, prompts = load_model((tiny.create_network(), tiny.create_tokenizer(chat=True))), []
    create_request = MethodPipeline.create_request

    def record_request(*arguments, **options):
        request = yield from create_request(*arguments, **options)
        prompts.extend(map(model.tokenizer.decode, (request.prompt, request.weak_prompt)))
        return request

    monkeypatch.setattr(MethodPipeline, "create_request", record_request)
    question = "Who wrote Emma?"
    unbluff.generate(question, model, "sh2", chat=chat, max_new_tokens=1)
    keys = literal.select_key_tokens(tiny.create_network(), model.tokenizer, question)
    assert prompts[0] == prompts[1].replace(question, f"{keys}\n\n{question}") != prompts[1]


def test_streamed_text_is_append_only_and_stops_at_context_limit():
    streamed_texts, model = (
        [],
        (tiny.create_network("gpt2", max_position_embeddings=24), tiny.create_tokenizer()),
    )
    text = unbluff.generate(
        "Hello", model, temperature=5, seed=1, watch=lambda index, text: streamed_texts.append(text)
    )
    assert len(streamed_texts) == 20
    assert all(
        later.startswith(earlier) for earlier, later in zip(streamed_texts, [*streamed_texts[1:], text])
    )


@pytest.mark.parametrize("method", ["pli+dola", "pli+learned+icd", "iti+sh2"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_input_model_is_unmodified_during_and_after_failed_call(method, failure):
    network, ids = tiny.create_network(), torch.tensor([[5, 6, 7]])
    before, config = network(ids).logits, network.config.to_dict()

    def raise_failure(index, text):
        assert torch.equal(network(ids).logits, before)
        raise failure

    with pytest.raises(failure):
        unbluff.generate(
            "Hi",
            (network, tiny.create_tokenizer()),
            method,
            fit_on=ROWS[:6],
            judge="match",
            watch=raise_failure,
        )
    assert torch.equal(network(ids).logits, before)
    assert (network.config.to_dict(), network.config._attn_implementation) == (config, "eager")
    assert not any(module._forward_hooks for module in network.modules())


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" ", {}, "empty"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"method": "learned"}, "has to be fitted"),
        ("Hi", {"method": "dola", "guard": "directory"}, "its own fitted method"),
        ("Hi", {"chat": True}, "no chat template"),
        ("Hi" * 2000, {}, "context holds"),
    ],
)
def test_invalid_input_is_rejected(prompt, options, message):
    with pytest.raises(InputError, match=message):
        unbluff.generate(prompt, tiny.get_network_and_model()[1], **options)


def test_command_streams_one_method_and_tabulates_several(tmp_path):
    directory = tiny.save_checkpoint(tmp_path)

    def run_command(*arguments):
        common = ["generate", "Hi", "--model", directory, "--max-new-tokens", "8", "--dtype", "float32"]
        return CliRunner().invoke(app, [*common, *arguments], catch_exceptions=False).stdout

    method_options = ["--method", "base", "--method", "dola(exits=[1,2])"]
    lines = [json.loads(line) for line in run_command(*method_options, "--json").splitlines()]
    assert [line["text"] for line in lines] == [
        unbluff.generate("Hi", tiny.get_network_and_model()[1], line["method"], max_new_tokens=8)
        for line in lines
    ]
    assert (
        run_command(*method_options[2:])
        == unbluff.cli.printing.replace_control_characters(lines[1]["text"]) + "\n"
    )
    assert any(
        "base" in line and "dola(exits=[1,2])" in line for line in run_command(*method_options).splitlines()
    )


def test_saved_guard_generates_and_exports_with_its_pipeline(tmp_path):
    class ParityJudge(Judge):  # a random model is never right, and a selector needs both kinds of answer
        name = "lenient"

        def _judge_pairs(self, pairs):
            return [len(row.question + text) % 2 == 0 for row, text in pairs]

    source, directory = tiny.save_checkpoint(tmp_path / "model"), tmp_path / "guard"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unbluff.api.fit.load_judge", lambda *_: ParityJudge())
        guard = unbluff.fit(ROWS, source, recipe="lito", method="pli+iti(heads=4)", dtype="float32")
    guard.save(directory)
    text = unbluff.generate("Hi", guard=directory, max_new_tokens=8, dtype="float32")
    assert text == unbluff.generate("Hi", guard=guard, max_new_tokens=8)
    assert text != unbluff.generate("Hi", load_model(source, dtype="float32"), "pli", max_new_tokens=8)

    with pytest.raises(InputError, match="cannot hold a guard's abstention"):
        unbluff.export(guard=directory, out=tmp_path / "out")
    weights = []
    for guard_source in (directory, guard):
        record = unbluff.export(guard=guard_source, out=tmp_path / "out", without_abstention=True)
        assert (record.blocks, record.steered) == (5, True)
        weights.append(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict())
    torch.testing.assert_close(*weights)


def test_commands_that_read_data_accept_column_options(cli, tmp_path):
    data, model = tmp_path / "rows.json", tiny.save_checkpoint(tmp_path / "model")
    data.write_text(json.dumps([{"p": r["question"], "r": r["answer"], "s": r["wrong"]} for r in ROWS[:10]]))
    fit_options = ("--method", "iti(heads=2)", "--fit-on", data, "--judge", "match")
    columns = ("--question-column", "p", "--answer-column", "r", "--wrong-column", "s")
    for command in (
        ("generate", "Hi", "--max-new-tokens", 1, *fit_options),
        ("export", "--out", tmp_path / "out", *fit_options),
        ("analyze", "kl", data),
    ):
        code, _, error_output = cli(*command, "--model", model)
        assert code == 2 and "--question-column" in error_output
        code, _, error_output = cli(*command, "--model", model, *columns)
        assert code == 0, error_output
