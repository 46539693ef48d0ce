PYTHON ?= python3
VENV ?= .venv
# For make gpu. `small` only checks the command, and runs on a CPU too.
SIZE ?= full
BIN := $(VENV)/bin

# The Hub's HTTP client raises OverflowError on a timeout above 2,147,483 s, so cap it at one day.
ifdef HF_HUB_ETAG_TIMEOUT
export HF_HUB_ETAG_TIMEOUT := $(shell awk 'BEGIN { t = $(HF_HUB_ETAG_TIMEOUT); print (t > 86400 ? 86400 : t) }')
endif

.PHONY: demo run-demo test lint gpu check-python
.DELETE_ON_ERROR:

# In an environment of its own, since some of the test tools print warnings whenever transformers is imported.
demo:
	@$(MAKE) --no-print-directory run-demo VENV=$(VENV)-demo

run-demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# With the Python that is already there: a GPU machine has its own torch, and often no network.
gpu:
	@$(PYTHON) -m benchmarks.gpu --size $(SIZE)

# Of the environment if it exists, since an earlier checkout may have created it.
check-python:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -c 'import sys; sys.version_info >= (3, 15) or sys.exit( \
	"ppl-callbacks needs Python 3.15 or later, but %s is %s. Delete any $(VENV) and pass PYTHON=python3.15 to make." \
	% (sys.executable, sys.version.split()[0]))'

$(BIN)/python: | check-python
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
