"""Real kills and failing writes, in a forked copy of this process."""

import json
import os
import resource
import signal
import sys
from multiprocessing import get_context
from types import SimpleNamespace

import psutil
import pytest
import torch
from huggingface_hub import constants

from unbluff.cli import main
from unbluff.engine import Scheduler


def build_arguments(verb, toy, out, changed=False):
    """The changed one gives another result, so that its work is new."""
    source = {"fit": [toy.train], "eval": [toy.test], "export": []}[verb]
    method = "pli(blend=lerp)" if changed else "pli"
    prompt_options = [] if verb == "export" else ["--judge", "match", "--prompt", toy.prompt]
    return [verb, *source, "--model", toy.model, "--method", method, *prompt_options, "--out", out, "--json"]


def run_in_fork(arguments, fault):
    """The command's exit code and standard error."""
    context = get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run_child():
        torch.set_num_threads(1)  # a fork has none of the other threads
        sys.argv, sys.stderr = ["unbluff", *map(str, arguments)], open(writer.fileno(), "w", 1)  # noqa: SIM115
        fault()
        main()

    process = context.Process(target=run_child)
    process.start()
    writer.close()
    with open(reader.fileno(), closefd=False) as errors:
        text = errors.read()
    process.join()
    return process.exitcode, text


def create_signal_fault(number, at_step):
    def fault():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run_step, steps = Scheduler.run_step, []

        def run_counted_step(scheduler):
            steps.append(None)
            if len(steps) == at_step:
                os.kill(os.getpid(), number)
            run_step(scheduler)

        Scheduler.run_step = run_counted_step

    return fault


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("verb", ["fit", "eval", "export"])
def test_earlier_output_survives_a_fault_and_a_rerun_finishes(verb, toy, cli, tmp_path):
    out, at_step = tmp_path / "out", 1 if verb == "export" else 3
    assert cli(*build_arguments(verb, toy, out))[0] == 0
    earlier, changed_arguments = read_files(out), build_arguments(verb, toy, out, changed=True)
    faults = [
        (limit_file_size, 1),
        (create_signal_fault(signal.SIGINT, at_step), 130),
        (create_signal_fault(signal.SIGKILL, at_step), -9),
    ]
    for fault, expected in faults:
        code, errors = run_in_fork(changed_arguments, fault)
        assert code == expected and "Traceback" not in errors, errors
        assert fault is not limit_file_size or "The disk is full" in errors, errors
        assert read_files(out) == earlier

    resumed, clean = (
        cli(*build_arguments(verb, toy, directory, changed=True)) for directory in (out, tmp_path / "clean")
    )
    assert read_files(out) != earlier and not list(tmp_path.glob(".*.saving"))
    metric_getters = {
        "fit": lambda x: x["error_bound"],
        "eval": lambda x: x["results"][0]["metrics"]["accuracy"],
    }
    get_metric = metric_getters.get(verb, lambda x: x["method"])
    assert get_metric(json.loads(resumed[1])) == get_metric(json.loads(clean[1]))


@pytest.mark.parametrize("verb", ["fit", "eval", "export"])
@pytest.mark.parametrize("fault", ["offline", "misspelt", "memory"])
def test_unavailable_model_gives_a_two_line_error_and_no_directory(
    verb, fault, toy, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    arguments = build_arguments(verb, toy, tmp_path / "out")
    if fault == "memory":
        for kind in ("virtual_memory", "swap_memory"):
            monkeypatch.setattr(psutil, kind, lambda: SimpleNamespace(total=1000))
    else:
        arguments[arguments.index(toy.model)] = "nobody/nothing" if fault == "offline" else toy.model + "x"
    code, output, errors = cli(*arguments)
    assert (code, output, errors.count("\n")) == (1 if fault == "memory" else 2, "", 2), errors
    assert ("too little memory" if fault == "memory" else "spelling and the network") in errors
    assert not list(tmp_path.iterdir())
