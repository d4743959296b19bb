PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo lab setup test test-slow lint confirm notebooks bench bench-demo bench-peers bench-robustness

demo: $(READY)
	$(BIN)/advlib run --profile demo

lab: $(READY)
	$(BIN)/jupyter lab notebooks/00_start_here.ipynb

setup: $(READY)

test: $(READY)
	$(BIN)/pytest --nbval --nbval-current-env -m "not slow"

test-slow: $(READY)
	$(BIN)/pip install --quiet --editable ".[slow-tests]"
	$(BIN)/pytest tests -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Record the code as released, once results are known to be unchanged or versions are raised: docs/architecture.md.
confirm: $(READY)
	$(BIN)/python tests/released.py

# Refresh the committed outputs. The demo comes first, for the scoreboard to collect.
notebooks: demo
	$(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.store_widget_state=False \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# Run these while nothing else does. The peers pin old versions of what they share with advlib, hence --no-deps.
bench: $(READY)
	$(BIN)/python -m benchmarks.breadth

bench-demo: $(READY)
	$(BIN)/python -m benchmarks.demo

bench-peers: $(READY)
	$(BIN)/pip install --quiet --no-deps foolbox eagerpy GitPython gitdb smmap torchattacks adv-lib
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-robustness: $(READY)
	$(BIN)/pip install --quiet --no-deps torchattacks
	$(BIN)/python -m benchmarks.robustness $(ARGS)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("advlib needs Python 3.11 or later; run make with PYTHON=python3.11.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
