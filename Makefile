# The first Python on the path that the dependencies support, unless PYTHON names one.
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install quickstart tools test test-slow lint docs lock

install: $(INSTALLED)

# pip compiles bytecode as it installs, without which workers take far longer to start.
$(INSTALLED): requirements.txt pyproject.toml
	@test -n "$(PYTHON)" || { echo "Shardline needs Python 3.11 or 3.12."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, this downloads about 4 GB."
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/shardline train quickstart

# Needs micromamba. Without MinIO, the tests of S3 skip.
tools: .tools/bin/minio

.tools/bin/minio:
	micromamba create -y -p "$(CURDIR)/.tools" -c conda-forge minio-server=2025.01.20.14.49.07

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the source again.
# The GPU tests run alone, as some of them fill its memory.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q launch actors trainer shardline configs benchmarks
	$(BIN)/pytest -m "not gpu and not slow" --numprocesses 2 --dist loadfile
	$(BIN)/pytest -m gpu

test-slow: $(INSTALLED)
	$(BIN)/pytest -m "slow and not gpu" --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python -m launch.config.reference docs/reference/config.md

# Needs uv. Pins stay as they are unless pyproject.toml rules them out.
lock:
	uv pip compile --quiet pyproject.toml --extra dev --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.txt
	uv pip compile --quiet --group serve --constraint requirements.txt --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --output-file requirements-serve.txt
