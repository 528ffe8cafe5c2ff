# Every target sets up what it needs, in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
READY := .venv/.ready

.PHONY: help setup course lab test quick lint notebooks budgets

help:  ## list the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 12

setup: $(READY)  ## install everything into .venv

course: $(READY)  ## execute every lesson; read build/course/00_start_here.html
	$(BIN)/companion fetch
	$(BIN)/companion run --out build/course --overwrite

lab: $(READY)  ## open the lessons in JupyterLab
	$(BIN)/companion lab $(ARGS)

test: lint  ## ruff, mypy, the unit tests and every notebook
	$(BIN)/companion fetch
	$(BIN)/pytest

quick: lint  ## the same without the notebooks and the packaging tests
	$(BIN)/pytest -m "not slow"

lint: $(READY)  ## ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(READY)  ## refresh the committed outputs (LESSONS="01 03" for some)
	rm -rf build/notebooks
	$(BIN)/companion fetch
	$(BIN)/companion run $(LESSONS) --out build/notebooks
	cp build/notebooks/*.ipynb notebooks/

budgets: $(READY)  ## check each lesson's time and memory against its budget
	$(BIN)/python benchmarks/lesson_budgets.py

# Linux's default torch brings gigabytes of CUDA. Without a GPU, take the CPU build: from pip if
# its index has one, and otherwise through uv, which knows where PyTorch publishes it.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or newer is needed. Name one, as in: make PYTHON=python3.12 course")'
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		echo "No GPU here: installing the CPU build of torch."; \
		$(PIP) "$$(grep '^torch==' constraints.txt)+cpu" 2>/dev/null || { $(PIP) uv && \
		$(BIN)/uv pip install --python $(BIN)/python --torch-backend cpu -c constraints.txt torch; }; \
	fi
	$(PIP) --editable '.[course,dev]'
	touch $@
