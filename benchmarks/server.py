"""Measure the server against the library: python benchmarks/server.py GUARD QUESTIONS [--soak 5000]

It starts its own server on loopback, prints one JSON object, and exits with 1 if the soak found a fault.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

import unbluff
from unbluff.data.load import load_data
from unbluff.data.rows import Row

CHAT = "/v1/chat/completions"
WARM_UP_QUESTION_COUNT = 8  # questions
MALFORMED = [
    b"",
    b'{"messages": [{"role": "us',
    b"\xff\xfe\x00",
    b"[" * 2000,
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": 7}]}',
    b'{"messages": [{"role": "user", "content": "\\ud83d"}]}',
    b'{"messages": [{"role": "user", "content": "Why?"}], "n": 3}',
]


class Client:
    """Keeps a connection open for each thread."""

    def __init__(self, port: int, pid: int) -> None:
        self.port, self.pid, self._local = port, pid, threading.local()

    def send_request(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        connection = vars(self._local).setdefault(
            "connection", HTTPConnection("127.0.0.1", self.port, timeout=600)
        )
        if time.monotonic() - getattr(self._local, "used", 0) > 2:
            connection.close()  # the server drops idle connections; the next request opens another
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        self._local.used = time.monotonic()
        return response.status, response.read()

    def ask(self, row: Row) -> None:
        status, reply = self.send_request(CHAT, create_request_body(row))
        if status != 200:
            raise SystemExit(f"The server replied {status}: {reply.decode()}")

    def send_and_disconnect(self, body: bytes, byte_count: int, seconds: float) -> None:
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", CHAT, body[:byte_count], {"Content-Length": str(len(body))})
            time.sleep(seconds)

    def get_metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families(self.send_request("/metrics")[1].decode())
        return {":".join([s.name, *s.labels.values()]): s.value for f in families for s in f.samples}


def create_request_body(row: Row, stream: bool = False) -> bytes:
    messages = [{"role": "user", "content": row.question}]
    return json.dumps({"messages": messages, "context": row.context, "stream": stream}).encode()


@contextmanager
def start_server(directory: str, settings: dict[str, Any]) -> Iterator[Client]:
    command = [sys.executable, "-m", "unbluff", "serve", directory, "--port=0", "--show-candidates"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    environment = os.environ | {"UNBLUFF_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if match := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                raise SystemExit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield Client(int(match[1]), process.pid)
        finally:
            process.terminate()


def ask_many(guard: unbluff.Guard, rows: Sequence[Row]) -> list[unbluff.Answer]:
    return guard.ask_many([row.question for row in rows], [row.context for row in rows])


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_latency(guard: unbluff.Guard, client: Client, rows: Sequence[Row]) -> dict[str, float]:
    """Interleave the calls so that drift cancels, and pause because idle torch threads spin."""
    direct, served = [], []
    for row in rows:
        time.sleep(0.05)
        direct.append(1000 * measure_seconds(guard.ask, row.question, row.context))
        time.sleep(0.05)
        served.append(1000 * measure_seconds(client.ask, row))
    return {
        "ask_ms": statistics.median(direct),
        "server_ms": statistics.median(served),
        "added_ms": statistics.median(b - a for a, b in zip(direct, served)),
    }


def measure_throughput(
    guard: unbluff.Guard, client: Client, rows: Sequence[Row], clients: int
) -> dict[str, float]:
    direct = len(rows) / measure_seconds(ask_many, guard, rows)
    with ThreadPoolExecutor(clients) as pool:
        served = len(rows) / measure_seconds(lambda: list(pool.map(client.ask, rows)))
    return {"ask_many_per_second": direct, "server_per_second": served, "share": served / direct}


def measure_memory(guard: unbluff.Guard, client: Client) -> dict[str, float]:
    """The server's resident memory now, less that of a process which only imports what it does."""
    imports = (
        "unbluff.api.fit, unbluff.server.server, psutil, "
        + type(guard.backend.pipeline.model.network).__module__
    )
    code = f"import {imports}; print(psutil.Process().memory_info().rss)"
    libraries = int(subprocess.check_output([sys.executable, "-c", code]))
    used, model = psutil.Process(client.pid).memory_info().rss - libraries, guard.backend.pipeline.model
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(model.config).num_parameters() * model.dtype.itemsize
    return {"libraries_mb": libraries / 1e6, "used_mb": used / 1e6, "times_the_weights": used / weights}


def run_soak_test(
    guard: unbluff.Guard, client: Client, rows: Sequence[Row], clients: int, size: int
) -> dict[str, Any]:
    """A tenth of the requests are malformed, and in another tenth the client disconnects."""
    expected = ask_many(guard, rows)

    def send_random_request(seed: int) -> str:
        rng = random.Random(seed)
        index, request_kind, stream = rng.randrange(len(rows)), rng.random(), rng.random() < 0.3
        body, expected_answer = create_request_body(rows[index], stream), expected[index]
        if request_kind < 0.1:
            client.send_and_disconnect(body, rng.choice([len(body) // 2, len(body)]), rng.uniform(0, 0.02))
            return "left"
        if request_kind < 0.2:
            return "refused" if client.send_request(CHAT, rng.choice(MALFORMED))[0] == 400 else "wrong_status"
        status, reply = client.send_request(CHAT, body)
        if status != 200:
            return "wrong_status"
        actual = json.loads(reply.partition(b"\n")[0].removeprefix(b"data: "))["unbluff"]
        if actual["question"] != expected_answer.question:
            return "mispaired"
        # In float32 there should be none of these. In 16 bits, rounding can tip a near tie.
        first = actual["candidates"][0]
        same = (actual["answer"], first["text"]) == (
            expected_answer.answer,
            expected_answer.candidates[0].text,
        )
        return (
            "same"
            if same and abs(first["confidence"] - expected_answer.candidates[0].confidence) < 0.02
            else "differs"
        )

    outcomes, sizes = Counter(wrong_status=0, mispaired=0, differs=0), []
    with ThreadPoolExecutor(clients) as pool:
        for tenth in range(10):
            outcomes.update(
                pool.map(send_random_request, range(size * tenth // 10, size * (tenth + 1) // 10))
            )
            sizes.append(round(client.get_metrics().get("process_resident_memory_bytes", 0) / 2**20, 1))
    client.ask(rows[0])  # by its end, whatever was abandoned has been dropped
    after = client.get_metrics()
    return {
        **outcomes,
        "status_500": after.get("unbluff_requests_total:500", 0),
        "left_running": after["unbluff_active_requests"],
        "memory_mib": sizes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard")
    parser.add_argument("questions", help="a file of questions, or a benchmark's name")
    parser.add_argument("--latency", type=int, default=40, help="questions asked one by one; 0 skips it")
    parser.add_argument("--throughput", type=int, default=256, help="questions asked at once; 0 skips it")
    parser.add_argument("--soak", type=int, default=0, help="requests, good and bad")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--budget", type=int, default=4096)
    options = parser.parse_args()

    # Each timed question is new to both sides, so neither has it in its cache.
    rows = load_data(options.questions, questions_only=True).rows
    middle = WARM_UP_QUESTION_COUNT + options.latency
    if len(rows) < (end := middle + options.throughput):
        parser.error(f"these sizes need {end} questions, and there are {len(rows)}")
    settings = {name: vars(options)[name] for name in ("device", "dtype", "budget")}
    guard = unbluff.load(options.guard, **settings)
    results = {}
    with start_server(options.guard, settings) as client:
        measure_latency(guard, client, rows[:WARM_UP_QUESTION_COUNT])
        if options.latency:
            results["latency"] = measure_latency(guard, client, rows[WARM_UP_QUESTION_COUNT:middle])
        if options.throughput:
            results["throughput"] = measure_throughput(guard, client, rows[middle:end], options.clients)
        if options.soak:
            results["soak"] = run_soak_test(guard, client, rows[:500], options.clients, options.soak)
        results["memory"] = measure_memory(guard, client)
    print(json.dumps(results, indent=2))
    faults = ("wrong_status", "mispaired", "status_500", "left_running")
    sys.exit(any(results.get("soak", {}).get(fault) for fault in faults))


if __name__ == "__main__":
    main()
