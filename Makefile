PYTHON ?= python3
VENV ?= .venv
TESTS ?= tests

BIN := $(VENV)/bin
VERSION := $(shell $(PYTHON) -c "import platform; print(platform.python_version())")
export ORT_DISABLE_TELEMETRY := 1

.PHONY: run test coverage lint docs

run: $(VENV)/has-package
	$(BIN)/signrl train

test: $(VENV)/has-test
	$(BIN)/pytest -n 2 $(TESTS)

# Numba's cache starts empty, since compiled lines are counted as they are compiled.
coverage: $(VENV)/has-test
	rm -rf $(VENV)/numba-cache
	NUMBA_CACHE_DIR=$(abspath $(VENV)/numba-cache) $(BIN)/python -m pytest -n 2 -p tests.jit_coverage --cov $(TESTS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

# All targets share one venv, because torch takes 7 GB. Another version of Python makes it anew.
$(VENV)/python-$(VERSION):
	test "$$($(BIN)/python -V 2>&1)" = "Python $(VERSION)" || $(PYTHON) -m venv --clear $(VENV)
	touch $@

$(VENV)/has-%: $(VENV)/python-$(VERSION) pyproject.toml constraints/tested.txt
	$(BIN)/pip install --quiet --constraint constraints/tested.txt --editable ".$(filter-out [package],[$*])"
	touch $@
