# The interpreter in .python-version if it is installed, or else python3. The fallback is resolved outside
# this directory, where a version manager does not insist on .python-version.
FIND_PYTHON := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$$(cat .python-version) $(FIND_PYTHON) 2>/dev/null || (cd / && python3 $(FIND_PYTHON)))
GUARD ?= build/sciq
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: install demo test bench

install: .venv/installed

$(BIN)/python:
	"$(PYTHON)" -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) -e ".[docs]"
	touch $@

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) -e ".[docs,serve,ray,split,induce,harness,dev]"
	touch $@ .venv/demo-installed

demo: .venv/demo-installed
	$(BIN)/unbluff demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup

# LLAMA="--llama-server BINARY --gguf FILE" adds llama.cpp. docs/performance.md says how to build it.
bench: install $(GUARD)/guard.json
	$(BIN)/python benchmarks/answers.py $(GUARD) $(LLAMA)
	$(BIN)/python benchmarks/scoring.py --questions 40 --every 16 --trial 4 --batch-sizes 1 4 --dtype auto

$(GUARD)/guard.json: | install
	$(BIN)/unbluff fit sciq --model HuggingFaceTB/SmolLM2-360M-Instruct --judge match --out $(GUARD)
