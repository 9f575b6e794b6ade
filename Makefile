PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
CONDA := $(shell command -v micromamba || command -v conda)
# PostgreSQL refuses root, and the user that it then runs as may not be let into this checkout.
SERVERS ?= $(if $(filter 0,$(shell id -u)),/var/cache/ckptforge-tests,$(CURDIR)/.servers)

QUICK := tests/service/recipe $(addprefix tests/workers/,tensors streaming engine/test_conversion.py \
	$(addprefix readers/,test_folders.py test_torch_files.py deepspeed/test_base.py deepspeed/test_refusals.py) \
	$(addprefix steps/,test_editing.py test_budgets.py test_blockdiag.py test_vocabulary.py lora/test_refusals.py))

# Tests and benchmarks start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test suite quick lint sweep chaos gpu bench format servers

demo: .venv/.runtime
	@$(BIN)/python examples/demo.py

test: .venv/.dev servers
	@$(MAKE) --no-print-directory --jobs 2 lint suite

suite: .venv/.dev
	$(BIN)/pytest --numprocesses 4 --no-loadscope-reorder $(ARGS)

# The conversion itself, with no server, browser, download or training framework.
quick: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m 'not server and not hub and not gpu' $(QUICK) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: .venv/.dev
	$(BIN)/python -m tests.sweep $(ARGS)

chaos: .venv/.dev servers
	$(BIN)/python -m tests.system.chaos $(ARGS)

# Once .venv is made, this needs no network.
gpu: .venv/.dev
	$(BIN)/pytest -m gpu tests/workers/steps tests/workers/writers
	$(BIN)/python -m benchmarks --device cuda $(ARGS)

bench: .venv/.dev $(if $(findstring cuda,$(ARGS)),,servers)
	$(BIN)/python -m benchmarks $(ARGS)

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

servers:
ifneq ($(CONDA),)
	@umask 022; test -x $(SERVERS)/bin/llama-debug || $(CONDA) create --quiet --yes --prefix $(SERVERS) \
		--override-channels --channel conda-forge redis-server seaweedfs postgresql docker-compose socat 'llama.cpp=*=cpu*'
	@test .servers -ef $(SERVERS) || { rm -rf .servers && ln -s $(SERVERS) .servers; }
endif

.venv/.runtime: pyproject.toml constraints.txt
	@echo "Installing into .venv. The first time, this takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(PIP) --editable '.[dev]'
	@touch $@
