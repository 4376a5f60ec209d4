"""Limits on prompts, JSON nesting and connections."""

import select
import socket
from contextlib import suppress

import pytest

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
OVERSIZED_REQUEST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"


def test_huge_prompt_is_rejected_without_full_tokenization(start_server, guard, monkeypatch):
    client, tokenizer, lengths = start_server(), guard.backend.pipeline.model.tokenizer, []
    encode = type(tokenizer).encode

    def record_length(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "encode", record_length)
    for body in ({"prompt": "word " * 190_000}, {"prompt": "Why?", "context": "word " * 190_000}):
        status, reply = client.call_route(body, "/v1/completions")
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(lengths) < 100_000


def test_token_limit_is_exact_for_long_tokens():
    from unbluff.server.runner import _exceeds_token_limit

    text = ("x" * 99 + " ") * 500
    assert [
        _exceeds_token_limit(lambda prefix: len(prefix.split()), text, limit) for limit in (499, 500)
    ] == [True, False]


@pytest.mark.parametrize("field", ["metadata", "tools", "messages"])
def test_deeply_nested_body_is_rejected(start_server, field):
    body = f'{{"prompt": "Why?", "{field}": {"[" * 5000}{"]" * 5000}}}'.encode()
    status, reply = start_server().call_route(body, "/v1/completions")
    assert (status, reply["error"]["code"]) == (400, "invalid_value")


@pytest.mark.parametrize(
    ("initial_bytes", "repeated_bytes"),
    [
        (b"", b""),
        (b"GET /health HTTP/1.1\r\nX-Slow: ", b"a"),
        (HEALTH_REQUEST + b"GET /health HTTP/1.1\r\nX-Slow: ", b"a"),
        (OVERSIZED_REQUEST, b"a"),
    ],
    ids=["silent", "incomplete headers", "incomplete second request", "body after 413"],
)
def test_connection_without_a_complete_request_is_closed(start_server, initial_bytes, repeated_bytes):
    client = start_server(header_timeout_seconds=0.2)
    with socket.create_connection(("127.0.0.1", client.port)) as connection, suppress(ConnectionError):
        connection.sendall(initial_bytes)
        for _ in range(600):
            if select.select([connection], [], [], 0.05)[0] and not connection.recv(4096):
                return
            connection.sendall(repeated_bytes)
        pytest.fail("The connection is still open.")


def test_header_timeout_does_not_interrupt_a_running_request(start_server, answered_example):
    client = start_server(header_timeout_seconds=1)
    permits = client.pause_batch()
    running = client.send_request(answered_example.question)
    with socket.create_connection(("127.0.0.1", client.port), timeout=60) as silent:
        assert silent.recv(1) == b""  # opened later, so the first connection's timer has fired too
    permits.release(10**6)
    assert client.read_response(running)[1]["unbluff"]["answer"] == answered_example.answer
