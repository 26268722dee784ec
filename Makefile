PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu-check docs

demo: .venv/installed
	$(BIN)/paceline demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python tools/options_page.py > docs/options.md

# DATA is a folder with imagenet-200.rec and the CIFAR-10 packs; see docs/performance.md.
benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks --data $(DATA) $(ONLY)

# Uses the Python that is active, as on a GPU node, and downloads nothing. DATA is optional.
gpu-check:
	BENCHMARK_WORK=$(CURDIR)/benchmarks/.work/$(if $(DATA),real,made-up) PYTHONPATH=src:$$PYTHONPATH \
		$(PYTHON) -m benchmarks.gpu_check $(DATA)

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
