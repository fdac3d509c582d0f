PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip's usual torch for Linux brings gigabytes of CUDA. For the small CPU build, see CONTRIBUTING.md.
TORCH := $(shell grep '^torch' requirements-dev.txt)

.PHONY: demo test lint test-gpu test-oldest test-install

demo: $(VENV)/demo-ready
	$(BIN)/python examples/cartpole.py

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup

lint: $(VENV)/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: $(VENV)/dev-ready
	$(BIN)/python -m pytest -q --gpu tests/test_gpu.py

# The core tests, on the oldest versions that pyproject.toml allows. torch is not lowered: each build takes gigabytes.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q $(TORCH) pytest pytest-xdist hypothesis -e ".[analysis,contrib]" \
		$(shell grep -oE '(stable-baselines3|gymnasium|numpy|sb3-contrib|tensorboard|matplotlib|joblib)>=[0-9.]+' pyproject.toml | sed 's/>=/==/')
	.venv-oldest/bin/python -m pytest -q -n 2 --dist loadgroup -m "not full_setup"

# A wheel, an sdist and a git URL of HEAD, each with the required dependencies alone.
test-install: $(VENV)/dev-ready
	$(BIN)/python tests/check_install.py $(TORCH)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e ".[analysis]"
	touch $@

$(VENV)/dev-ready: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
