PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTHON_VERSION := $(shell cat .python-version)
PYTHON_IS_SUPPORTED = $(shell $(PYTHON) -c "import sys; print('yes' * (list(sys.version_info) >= [*map(int, '$(PYTHON_VERSION)'.split('.'))]))" 2>/dev/null)

.PHONY: install demo test lint benchmark

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/lgmf-server simulate

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/everything.py

.venv/pyvenv.cfg: .python-version
	$(if $(PYTHON_IS_SUPPORTED),,$(error LGMF needs Python $(PYTHON_VERSION) or later. Install it, then add PYTHON=python$(PYTHON_VERSION) to this command))
	$(PYTHON) -m venv --clear .venv

# Nothing is compiled: neuroCombat has no wheel, but is pure Python.
$(INSTALLED): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --only-binary :all: --no-binary neuroCombat \
		--constraint constraints.txt --editable '.[dev,extract]'
	touch $@
