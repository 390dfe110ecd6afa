PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard native/* proto/skerry/v1/* models/graphs/*/*)
BENCH := PYTHONPATH=scripts $(BIN)/python benchmarks

.PHONY: run test test-quick test-slow test-gpu lint graphs pictures
.PHONY: bench bench-load bench-limits bench-screen bench-retrieval bench-faithfulness bench-batch bench-sweep bench-precision bench-sizes bench-classifiers

run: .venv/.run
	$(BIN)/python scripts/demo.py

test: .venv/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-quick: .venv/.quick
	$(BIN)/pytest tests/quick

test-slow: .venv/.test
	$(BIN)/pytest -m slow

test-gpu: .venv/.cuda
	$(BIN)/pytest -m gpu tests/test_gpu.py
	$(BENCH)/gpu.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint native/*
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

graphs: .venv/.test
	$(BIN)/python models/regenerate.py

pictures: .venv/.test
	$(BIN)/python scripts/draw_pictures.py

bench: .venv/.peers
	$(BENCH)/speed.py

bench-load bench-limits bench-screen bench-batch bench-sweep bench-precision bench-sizes: bench-%: .venv/.test
	$(BENCH)/$*.py

bench-retrieval: .venv/.peers
	$(BENCH)/retrieval.py $(if $(XQUAD),--xquad $(XQUAD)) $(if $(RELEASE),--release $(RELEASE)) $(if $(SECTIONS),--sections $(SECTIONS))

bench-classifiers: .venv/.peers
	PYTHONPATH=scripts:tests $(BIN)/python benchmarks/classifiers.py

bench-faithfulness: .venv/.peers
	$(BENCH)/faithfulness.py $(if $(CUES),--cues $(CUES))

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'

.venv/.run: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.quick: .venv/.run
	$(BIN)/pip install --quiet --group quick
	touch $@

.venv/.test: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[export,parquet,ray,tracing]' --group test --group lint
	touch $@ .venv/.run

.venv/.cuda: .venv/.test
	$(BIN)/pip install --quiet --editable '.[cuda]'
	touch $@

.venv/.peers: .venv/.test
	$(BIN)/pip install --quiet --group bench
	touch $@
