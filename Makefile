# Each target sets up .venv by itself. TORCH picks another release: make test TORCH=torch==2.11.0
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadgroup --durations=15

.PHONY: demo test test-all test-libraries lint bench docs docs-serve

demo: $(VENV)/.examples
	$(BIN)/python -m purestep.examples.digits

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow or smoke'

test-all: $(VENV)/.dev
	$(PYTEST)

# In an environment of its own, with the torch that PyPI's torchvision needs.
test-libraries:
	$(MAKE) VENV=.venv-libraries TORCH=torchvision .venv-libraries/.libraries
	.venv-libraries/bin/python -m pytest -q tests/module/test_libraries.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.$(if $(shell command -v nvidia-smi),bench-gpu,bench)
	$(BIN)/python -m benchmarks

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

docs-serve: $(VENV)/.docs
	$(BIN)/mkdocs serve

$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@
