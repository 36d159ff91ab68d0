PYTHON ?= python3

# $(call venv,FOLDER,EXTRAS,CONSTRAINTS). Torch goes first, so that nothing else picks its version.
define venv
	$(PYTHON) -m venv $(1)
	$(1)/bin/pip install --quiet --constraint $(3) torch
	$(1)/bin/pip install --quiet --constraint $(3) --editable ".$(2)"
	touch $(1)/installed
endef

.PHONY: run test lint docs test-lowest

run: .venv/installed
	.venv/bin/signrl train

test: .venv-dev/installed
	.venv-dev/bin/pytest -n 2

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

docs: .venv-dev/installed
	.venv-dev/bin/mkdocs build --strict

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -n 2

.venv/installed: pyproject.toml constraints/tested.txt
	$(call venv,.venv,,constraints/tested.txt)

.venv-dev/installed: pyproject.toml constraints/tested.txt
	$(call venv,.venv-dev,[dev],constraints/tested.txt)

.venv-lowest/installed: pyproject.toml constraints/lowest.txt
	$(call venv,.venv-lowest,[test],constraints/lowest.txt)
