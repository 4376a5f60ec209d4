"""Jobs on a real local cluster of two workers."""

import json
import os
import runpy
import shutil
import signal
import socket
from contextlib import nullcontext
from ipaddress import ip_address

import psutil
import pytest
import tiny
import torch
from distributed_helpers import QUESTIONS, add_device_hooks, create_scoring_function
from toy import read_records

import unbluff
from unbluff.engine import load_model
from unbluff.errors import InputError
from unbluff.jobs.executor import Executor
from unbluff.methods import MethodPipeline
from unbluff.methods.base import METHODS

ray = pytest.importorskip("ray")

from unbluff.jobs import serialization  # noqa: E402
from unbluff.jobs.cluster import connect_to_ray, open_worker_pool, plan_workers  # noqa: E402

PLUGIN = """
from typing import ClassVar
from unbluff.methods import Difference

def scale_scores(scores, by):
    return by * scores

class Sharp(Difference):
    name: ClassVar[str] = "sharp"
    by: float = 2.0

    def scores(self, readings):
        return scale_scores(readings[0].logprobs, self.by)
"""


@pytest.mark.xdist_group("ray")
class TestLocalCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def map_fn():
        """A worker takes seconds to import torch, so all these tests share two."""
        with connect_to_ray("local", num_cpus=2, num_gpus=0), open_worker_pool("local") as map_fn:
            yield map_fn
        assert not ray.is_initialized()

    @pytest.fixture
    def mapped_functions(self, map_fn, monkeypatch):
        """Make every command use the shared workers, and list the functions that they map."""
        functions = []

        def record_call(function, items):
            functions.append(function)
            return map_fn(function, items)

        monkeypatch.setattr("unbluff.jobs.cluster.open_worker_pool", lambda address: nullcontext(record_call))
        return functions

    def test_fit_and_ask_equal_a_local_run(self, mapped_functions, toy, guard_directory, cli):
        local_guard, remote_guard = (toy.fit_guard(ray=address) for address in (None, "local"))
        for key in ("method", "rungs"):
            assert remote_guard.summary()[key] == local_guard.summary()[key]
        local, remote = local_guard.config.calibration, remote_guard.config.calibration
        assert remote.labels == local.labels
        assert remote.probabilities == pytest.approx(local.probabilities, abs=5e-3)
        assert mapped_functions
        command = ["ask", guard_directory, "--file", toy.test, "--dtype=float32", "--device=cpu"]
        code, printed, _ = cli(*command, "--ray=local")
        assert (code, printed) == cli(*command)[:2] and printed.count("Q: ") == len(read_records(toy.test))

    @pytest.mark.parametrize("command_name", ["evaluate", "search"])
    def test_evaluation_results_equal_a_local_run(self, mapped_functions, command_name, toy, tmp_path):
        data, model = tmp_path / "quiz.json", tiny.get_network_and_model()[1]
        data.write_text(json.dumps([record | {"wrong": "k"} for record in read_records(toy.test)[:40]]))
        options = {"methods": ["pli(at=1)", "pli(at=2)"], "protocol": "choice", "prompt": toy.prompt}
        local, remote = (
            getattr(unbluff, command_name)(data, model, ray=address, **options) for address in (None, "local")
        )
        assert mapped_functions and remote.get("winner") == local.get("winner")
        for expected, actual in zip(local["results"], remote["results"], strict=True):
            assert actual["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)

    def test_methods_and_models_need_no_shared_disk(self, map_fn, tmp_path):
        model = load_model(tiny.save_checkpoint(tmp_path / "expert"), device="cpu", dtype="float32")
        amateur = tiny.save_checkpoint(tmp_path / "amateur", seed=1, num_hidden_layers=2)
        pipelines = [
            MethodPipeline.from_spec(model, spec)
            for spec in ("pli+dola", f"cd(amateur='{amateur}')", "icd", "sh2")
        ]
        shutil.rmtree(tmp_path)
        pipelines.append(
            MethodPipeline.from_spec(
                load_model((add_device_hooks(tiny.create_network()), tiny.create_tokenizer())), "base"
            )
        )
        for scores in map(create_scoring_function, pipelines):
            assert list(map_fn(scores, QUESTIONS)) == pytest.approx(scores(QUESTIONS), abs=1e-3)

    @pytest.mark.parametrize("is_imported", [False, True])
    def test_user_method_is_serialized_by_value(self, map_fn, tmp_path, monkeypatch, is_imported):
        monkeypatch.setitem(METHODS, "sharp", None)
        (tmp_path / "sharp.py").write_text(PLUGIN)
        monkeypatch.syspath_prepend(tmp_path)
        __import__("sharp") if is_imported else runpy.run_path(str(tmp_path / "sharp.py"))
        shutil.rmtree(tmp_path)
        scores = create_scoring_function(
            MethodPipeline.from_spec(tiny.get_network_and_model()[1], "sharp(by=3)")
        )
        assert list(map_fn(scores, QUESTIONS)) == pytest.approx(scores(QUESTIONS), abs=1e-3)

    @pytest.mark.parametrize("family", tiny.FAMILIES)
    def test_model_serialization_round_trip(self, map_fn, family, tmp_path):
        model = load_model(tiny.save_checkpoint(tmp_path, family), device="cpu", dtype="float32")
        deserialized = serialization.get_model(serialization.put_model(model))
        before, after = (
            create_scoring_function(MethodPipeline.from_spec(each, "base"))(QUESTIONS[:1])
            for each in (model, deserialized)
        )
        assert after == pytest.approx(before, abs=1e-4) and deserialized.identity == model.identity

    def test_each_worker_loads_the_model_once_in_the_drivers_dtype(self, map_fn):
        model = load_model((tiny.create_network().bfloat16(), tiny.create_tokenizer()))

        def count_call(items):
            model.call_count = getattr(model, "call_count", 0) + 1
            return [(os.getpid(), model.call_count, model.dtype)]

        call_records = [record for _ in range(2) for record in map_fn(count_call, range(4))]
        assert len({pid for pid, _, _ in call_records} - {os.getpid()}) == 2
        assert [call_count for _, call_count, _ in call_records].count(1) == 2
        assert {dtype for _, _, dtype in call_records} == {torch.bfloat16}

    def test_worker_exception_is_reraised_unchanged(self, map_fn):
        def raise_input_error(items):
            raise InputError("Too long.")

        with pytest.raises(InputError, match=r"^Too long\.$"):
            list(map_fn(raise_input_error, [1]))
        assert list(map_fn(raise_input_error, [])) == []

    def test_local_cluster_listens_only_on_loopback(self, map_fn):
        child_pids = {process.pid for process in psutil.Process().children(recursive=True)}
        endpoints = [
            endpoint
            for c in psutil.net_connections()
            if c.pid in child_pids
            for endpoint in (c.laddr, c.raddr)
            if endpoint
        ]
        assert endpoints and all(
            ip_address(endpoint.ip.removeprefix("::ffff:")).is_loopback for endpoint in endpoints
        )
        commands = [p.info["cmdline"] or [] for p in psutil.process_iter(["cmdline"]) if p.pid in child_pids]
        assert not any(word.endswith("dashboard.py") for command in commands for word in command)

    def test_killing_a_worker_loses_and_repeats_no_record(self, map_fn, tmp_path):
        killed = tmp_path / "killed"

        def compute_squares(items):
            for number in items:
                if number == 150 and not killed.exists():
                    killed.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                yield number**2

        expected = [number**2 for number in range(300)]
        assert (
            list(Executor(tmp_path, map_fn).map_items("Squaring", compute_squares, list(range(300)), int, []))
            == expected
        )
        (journal,) = tmp_path.glob("cache/*")
        assert killed.exists() and list(map(int, journal.read_text().split()[1::2])) == expected


@pytest.mark.parametrize(
    ("nodes", "requested", "model_gpu_count", "expected"),
    [
        ([{"CPU": 1}], {}, 1, (1, 0, 1)),
        ([{"CPU": 8}], {}, 1, (4, 0, 2)),
        ([{}, {"CPU": 64}, {"CPU": 20}], {}, 1, (8, 0, 10)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}], {}, 1, (1, 1, 4)),
        ([{"CPU": 32, "GPU": 3}] * 2, {}, 2, (1, 2, 2)),
        ([{"CPU": 32, "GPU": 4}], {"CPU": 16, "GPU": 0}, 1, (16, 0, 2)),
    ],
)
def test_plan_workers_returns_resources_and_count(nodes, requested, model_gpu_count, expected):
    available = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
    resources, count = plan_workers(nodes, available, {"CPU": None, "GPU": None} | requested, model_gpu_count)
    assert (resources["CPU"], resources["GPU"], count) == expected


def test_invalid_settings_are_rejected_before_connecting(monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        for address in ("locl", f"127.0.0.1:{unlistening_socket.getsockname()[1]}"):
            with pytest.raises(InputError, match="Cannot use the Ray address"), open_worker_pool(address):
                pass
    with pytest.raises(InputError, match="No machine"):
        plan_workers([{"CPU": 2}], {}, {"CPU": 4, "GPU": None}, 1)
    monkeypatch.setenv("UNBLUFF_WORKER_CPUS", "0")
    with pytest.raises(InputError, match="UNBLUFF_WORKER_CPUS"), open_worker_pool("local"):
        pass
