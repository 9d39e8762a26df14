# Each target sets up what it needs in a virtual environment of its own making.
PYTHON ?= python3
# `make test TORCH=2.11.0 VISION=` tests another torch, without torchvision and timm.
TORCH ?=
VISION ?= torchvision timm
VENV ?= .venv$(if $(TORCH),-$(TORCH))
BIN := $(VENV)/bin
INSTALLER ?= $(BIN)/python -m pip install
INSTALL := $(INSTALLER) --quiet $(if $(TORCH),torch==$(TORCH))

.PHONY: demo test gpu lint bench clean

demo: $(VENV)/.tutorials
	$(BIN)/python tutorials/01_keep_a_function.py

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 -ra $(ARGS)

gpu: $(VENV)/.test
	$(BIN)/python -m pytest -ra tests/gpu
	$(BIN)/python benchmarks/gpu/llama.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.test
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/export.py

clean:
	rm -rf .venv* build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tutorials: setup.cfg | $(BIN)/python
	$(INSTALL) --editable '.[tutorials]'
	touch $@

$(VENV)/.test: setup.cfg | $(BIN)/python
	$(INSTALL) --editable '.[test]' $(VISION)
	touch $@

$(VENV)/.lint: $(VENV)/.test
	$(INSTALL) --editable '.[lint]'
	touch $@
