"""A new backend is one class and one registry entry."""

import inspect
import json
import threading
from dataclasses import fields
from functools import partial

import openai
import pytest

import unbluff
from unbluff.backends import registry
from unbluff.backends.candidates import CandidateSet, UnscoredCandidate
from unbluff.backends.protocol import Backend, BackendState, SequentialBatch
from unbluff.backends.requests import AnswerRequest
from unbluff.server.access import bind_socket
from unbluff.server.server import Server
from unbluff.server.settings import ServerSettings

ROWS = [{"question": f"{a} + {b}", "answer": str(a + b)} for a in range(30) for b in range(10)]


class AdderBackend(Backend):
    """Adds two numbers modulo `modulus`, so its answer is wrong if they overflow."""

    name = "adder"

    def __init__(self, modulus):
        self.modulus = modulus

    @classmethod
    def is_selected_by(cls, options):
        return str(options.model).startswith("adder:")

    @classmethod
    def from_options(cls, options, executor):
        return cls(int(options.model.removeprefix("adder:")))

    @classmethod
    def from_state(cls, state, options):
        return cls(**state.config)

    def get_state(self):
        return BackendState({"modulus": self.modulus})

    def open_batch(self):
        return SequentialBatch(self.generate_candidates)

    def generate_candidates(self, request):
        total = sum(map(int, request.question.split("+")))
        features = {"has_overflow": total >= self.modulus}
        return CandidateSet(candidates=[UnscoredCandidate(text=str(total % self.modulus), features=features)])


@pytest.fixture
def adder_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "BACKENDS", [AdderBackend, *registry.BACKENDS])
    unbluff.fit(ROWS, "adder:25", judge="match", work=tmp_path / "work").save(tmp_path / "guard")
    return tmp_path / "guard"


def test_custom_backend_is_fitted_saved_loaded_asked_and_evaluated(adder_directory, cli, tmp_path):
    assert len(inspect.getsourcelines(AdderBackend)[0]) < 40
    guard = unbluff.load(adder_directory, max_error=0.1)
    assert [answer.answer for answer in guard.ask_many(["3 + 4", "20 + 20"])] == ["7", None]
    assert guard.error_bound <= 0.1 and guard.coverage > 0.5
    assert json.loads(cli("ask", adder_directory, "11 + 12", "--json")[1])["answer"] == "23"
    results = unbluff.evaluate(ROWS, guard=adder_directory, out=tmp_path / "run")["results"]
    assert [(r["method"], round(r["metrics"]["error"], 2)) for r in results[:2]] == [
        ("guard", 0),
        ("base", 0.32),
    ]
    assert "adder" in unbluff.report(adder_directory, out=tmp_path / "scores.csv").read_text()


def test_custom_backend_is_served_and_a_failing_request_affects_no_other(adder_directory):
    settings = ServerSettings()
    with bind_socket("127.0.0.1", 0, settings) as listener:
        server = Server(unbluff.load(adder_directory), listener, settings)
        (thread := threading.Thread(target=server.serve_requests)).start()
        try:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=60)
            create = partial(client.chat.completions.create, model="adder")
            with pytest.raises(openai.InternalServerError):
                create(messages=[{"role": "user", "content": "not a sum"}])
            replies = [create(messages=[{"role": "user", "content": text}]) for text in ("3 + 4", "20 + 20")]
        finally:
            server.request_shutdown()
            thread.join()
    assert [reply.choices[0].message.content for reply in replies] == ["7", "I don't know."]


def test_selector_ignores_a_new_feature_and_names_a_missing_one(adder_directory, monkeypatch):
    guard = unbluff.load(adder_directory)
    expected = guard.ask("3 + 4").probability

    def set_features(**features):
        candidate_set = CandidateSet(candidates=[UnscoredCandidate(text="7", features=features)])
        monkeypatch.setattr(AdderBackend, "generate_candidates", lambda *_: candidate_set)

    set_features(new_vector=[5, 6], has_overflow=False)
    assert guard.ask("3 + 4").probability == expected
    set_features(new_scalar=1)
    with pytest.raises(unbluff.InputError, match="has_overflow"):
        guard.ask("3 + 4")


def test_unregistered_backend_is_named(adder_directory, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(unbluff.InputError, match="needs the backend 'adder'"):
        unbluff.load(adder_directory)


def test_request_has_no_gold_answers():
    assert {"answers", "wrong"}.isdisjoint(field.name for field in fields(AnswerRequest))
