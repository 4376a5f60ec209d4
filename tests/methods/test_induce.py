import json
import re

import pytest
import reference
import tiny
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import unbluff
from unbluff.cli import app
from unbluff.engine import load_model
from unbluff.errors import InputError
from unbluff.methods import MethodPipeline, Query
from unbluff.methods.prompts import Prompt

peft = pytest.importorskip("peft")
ROWS = [{"question": f"Is it {n}?", "answer": "yes", "wrong": "never"} for n in range(4)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_weak_model_matches_peft_and_shares_expert_weights(family, tmp_path):
    network, _ = tiny.get_network_and_model(family)
    packed = load_model(tiny.save_checkpoint(tmp_path / "model", family), dtype="float32", device="cpu")
    tokenizer, directory = packed.tokenizer, tmp_path / "adapter"
    prompt, answer = Prompt().encode_answer(tokenizer, "Is it 9?", None, "never")
    expert = reference.score_answer(network, prompt, answer)
    metadata = unbluff.induce(ROWS, network, tokenizer=tokenizer, out=directory, epochs=3, rate=0.01)
    assert metadata.losses[-1] < metadata.losses[0]
    assert torch.equal(reference.score_answer(network, prompt, answer), expert)
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())
    weak = reference.score_answer(
        peft.PeftModel.from_pretrained(tiny.create_network(family), directory), prompt, answer
    )
    assert weak.sum() > expert.sum()

    spec = f"icd(adapter={json.dumps(str(directory))}, raw=true)"
    state = MethodPipeline.from_spec(packed, spec).state
    directory.rename(tmp_path / "gone")
    pipeline = MethodPipeline.from_spec(packed, spec, state, scoring=True)
    ((result,),) = pipeline.engine.run_tasks([pipeline.score_answers(Query(Prompt(), "Is it 9?"), ["never"])])
    assert_close(result.scores, expert - weak, atol=5e-4, rtol=1e-4)
    first, second = (
        {*map(id, model.network.buffers()), *(weight.data_ptr() for weight in model.network.parameters())}
        for model in pipeline.engine.streams
    )
    assert first == second
    assert [
        model.depth
        for model in MethodPipeline.from_spec(
            packed, "pli(layer_settings=lower)+" + spec, state
        ).engine.streams
    ] == [6, 4]


def test_command_trains_on_halueval_and_adapter_rejects_other_models(tmp_path, monkeypatch):
    (tmp_path / "halueval").mkdir()
    for kind in ("one", "multi"):
        line = {"knowledge": "K.", "question": "Who?", "right_answer": "Ann", "hallucinated_answer": kind}
        (tmp_path / "halueval" / f"qa_{kind}-turn_data.json").write_text(json.dumps(line) + "\n")
    monkeypatch.setenv("UNBLUFF_DATA", str(tmp_path))
    output = tmp_path / "adapter"
    arguments = [
        "induce",
        "halueval",
        "--model",
        tiny.save_checkpoint(tmp_path / "m", chat=True),
        "--out",
        str(output),
        "--json",
    ]
    first, second = (
        CliRunner().invoke(app, [*arguments, "--epochs", "2"], catch_exceptions=False) for _ in "12"
    )
    assert json.loads(first.stdout)["examples"] == 2
    assert first.stdout == second.stdout

    spec = f"icd(adapter={json.dumps(str(output))})"
    with pytest.raises(InputError, match="trained on another model"):
        MethodPipeline.from_spec(tiny.get_network_and_model("qwen3")[1], spec)
    (output / "unbluff_adapter.json").unlink()  # as if someone else had trained it
    with pytest.raises(InputError, match="does not fit"):
        MethodPipeline.from_spec(tiny.get_network_and_model("qwen3")[1], spec)
    (output / "adapter_model.safetensors").write_text("cut")
    with pytest.raises(InputError, match="Cannot use the adapter"):
        MethodPipeline.from_spec(tiny.get_network_and_model()[1], spec)


def test_invalid_input_is_rejected_before_model_loading(tmp_path):
    with pytest.raises(InputError, match="no wrong answers"):
        unbluff.induce([{"question": "Who?", "answer": "Ann"}], tmp_path / "absent", out=tmp_path / "out")
    with pytest.raises(InputError, match=r"rank: .*greater than 0"):
        unbluff.induce(ROWS, tmp_path / "absent", out=tmp_path / "out", rank=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("rate", value) for value in (float("inf"), float("nan"), -1.0, 1e300)),
        *(("limit", value) for value in (-2, 0, 1.5)),
        *(("rank", 0), ("epochs", -1), ("batch", 0), ("seed", 2**64)),
    ],
)
def test_invalid_number_is_rejected_with_its_name_and_value(name, value, tmp_path):
    with pytest.raises(InputError, match=rf"^{name}\b.*, got {re.escape(str(value))}\."):
        unbluff.induce(
            ROWS, tiny.get_network_and_model()[1], out=tmp_path / "out", **{"epochs": 1, name: value}
        )
    assert not any(tmp_path.iterdir())


def test_divergence_in_the_last_step_writes_no_adapter(tmp_path, monkeypatch):
    def corrupt_weights(optimizer):
        optimizer.param_groups[0]["params"][0].data.fill_(float("nan"))

    monkeypatch.setattr(torch.optim.Adam, "step", corrupt_weights)
    with pytest.raises(unbluff.UnbluffError, match=r"diverged with rate=0\.5"):
        unbluff.induce(ROWS, tiny.get_network_and_model()[1], out=tmp_path / "out", epochs=1, rate=0.5)
    assert not any(tmp_path.iterdir())
