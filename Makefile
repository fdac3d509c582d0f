# The tests need ale-py and onnxruntime, and so this version. The demo takes any from it on.
TESTED := $(shell cat .python-version)
PYTHON ?= $(shell python$(TESTED) -c '' 2>/dev/null && echo python$(TESTED) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-gpu test-install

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

# A wheel, an sdist and a git URL of HEAD, each with the required dependencies alone.
test-install: $(VENV)/dev-ready
	$(BIN)/python tests/check_install.py

# $(call require,comparison,advice) stops with one line unless the venv's Python, or else PYTHON, compares so with TESTED.
interpreter = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
suits = $(shell $(interpreter) -c 'import sys; print(sys.version_info[:2] $(1) tuple(map(int, "$(TESTED)".split("."))))' 2>/dev/null)
remedy = $(if $(wildcard $(BIN)/python),delete $(VENV) and )run make with PYTHON=python$(TESTED)
require = $(if $(filter True,$(call suits,$(1))),,$(error $(2), which $(interpreter) is not: $(remedy)))

$(VENV)/demo-ready: pyproject.toml
	$(call require,>=,sb3-reinforce needs Python $(TESTED) or later)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[analysis]"
	touch $@

$(VENV)/dev-ready: pyproject.toml
	$(call require,==,The tests need Python $(TESTED))
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[analysis,contrib,zoo]" --group dev
	touch $@
