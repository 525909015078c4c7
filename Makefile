PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint install bench gpu-check

# DATA and OUT count only on make's command line, since clusters often export those names.
# They reach the shell as variables, so that no character in a path is read as a command.
given = $(if $(findstring command line,$(origin $1)),$(value $1))
demo: export DEMO_DATA := $(call given,DATA)
demo: export DEMO_OUT := $(call given,OUT)
demo: $(VENV)/.core
	@$(BIN)/pangu-dialogue demo $${DEMO_DATA:+--data "$$DEMO_DATA"} $${DEMO_OUT:+--out "$$DEMO_OUT"}

# The suite's tolerances and numbers of ranks are those of a CPU; gpu-check is for GPUs.
# Most of its time goes into starting processes, so two workers of one thread beat one of two, and bytecode is cached.
test: install
	CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.extras

bench: install
	$(BIN)/python benchmarks/clean.py
	$(BIN)/python benchmarks/clean_scores.py
	$(BIN)/python benchmarks/clean_scale.py
	$(BIN)/python benchmarks/train.py
	$(BIN)/python benchmarks/recipe.py
	$(BIN)/python benchmarks/talk.py
	$(BIN)/python benchmarks/continual.py
	$(BIN)/python benchmarks/full_size.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/serve.py
	$(BIN)/python benchmarks/evaluate.py
	$(BIN)/python benchmarks/quality.py
	$(BIN)/python benchmarks/collectives.py

gpu-check: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU. This check needs one, and a CUDA build of torch.")'
	$(BIN)/pytest tests/train/test_gpu.py
	$(BIN)/pytest tests/model/test_engine.py -k cuda
	$(BIN)/python benchmarks/full_steps.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# torch goes first and alone, so that no other package gets to choose its version.
$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	@touch $@

$(VENV)/.extras: $(VENV)/.core
	$(PIP) --editable '.[bench,dev,ray]'
	@touch $@
