PYTHON ?= python3
PROMPT ?= a blue square left of a yellow triangle
export PROMPT
BIN := .venv/bin
# The release that the Ascend rig's torch_npu is built for.
TORCH := torch==2.13.0

.PHONY: run test test-main test-ascend lint bench

run: .venv/ready
	$(BIN)/sd-npu generate "$$PROMPT" --compare -o out.png

test: test-main test-ascend

test-main: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

test-ascend: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.ascend.rig -m pytest -q -n 2 --dist worksteal tests/ascend

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/sd-npu bench

.venv/ready: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile $(TORCH) --editable ".[dev]"
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/peers npu-adapter==0.2.0
	@# pip would do this on one core. It fails only on files that are meant for another Python.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
