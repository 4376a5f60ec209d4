"""The whole path once, on the smallest real chat model."""

import re
from importlib.resources import files

import unbluff
from unbluff.data.load import load_data
from unbluff.engine import load_model


def test_a_guard_on_a_real_model(tmp_path):
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    rows = load_data(files("unbluff.data") / "demo.jsonl").rows[:70]
    unbluff.fit(rows, model, judge="match", method="learned(epochs=1)").save(tmp_path / "guard")
    guard = unbluff.load(tmp_path / "guard", dtype="float32")
    assert re.fullmatch("[0-9a-f]{40}", guard.backend.identity.revision)
    known, unknown = guard.ask_many(["What is the capital of Japan?", "Who composed the opera Der Vampyr?"])
    assert known.candidates[known.best_index].text == "Tokyo"
    assert unknown.abstained and unknown.probability < known.probability
