PYTHON ?= python3
BIN := .venv/bin

.PHONY: install serve cpu-kernels test test-slow lint links bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[test]'
	touch $@

serve: install
	exec $(BIN)/dsv4 serve

# Compiled once, and not by every test process.
cpu-kernels: install
	$(BIN)/python -c 'import dsv4.kernels.cpu'

test: cpu-kernels
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow

lint: install links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=.links $(BIN)/mypy -p dsv4
	MYPYPATH=.links:benchmarks $(BIN)/mypy benchmarks

# The four folders as the package `dsv4`: for mypy, and for PYTHONPATH where nothing can be installed.
links:
	mkdir -p .links/dsv4
	for folder in cluster worker model kernels; do ln -sfn ../../$$folder .links/dsv4/$$folder; done

bench: install
	for name in engines serving overhead host context ranks routing affinity; do $(BIN)/python benchmarks/$$name.py || exit; done
