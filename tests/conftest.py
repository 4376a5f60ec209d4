import os
import sys
from unittest.mock import patch

import made_up
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture(scope="session", autouse=True)
def disable_native_bfloat16():
    with patch("unbluff.engine.linear.has_native_bfloat16", return_value=False):
        yield


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    import toy

    return toy.build_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def guard(toy):
    return toy.fit_guard(method="learned(epochs=1, rate=0.002)")


@pytest.fixture(scope="session")
def guard_directory(guard, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "guard"
    guard.save(folder)
    return folder


@pytest.fixture
def benchmarks(tmp_path, monkeypatch):
    made_up.write_benchmarks(tmp_path)
    monkeypatch.setenv("UNBLUFF_DATA", str(tmp_path / "data"))
    return tmp_path


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, which saves importing torch again. Returns (exit code, stdout, stderr)."""
    from unbluff.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["unbluff", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
