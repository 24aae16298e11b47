PYTHON ?= python3
BIN := .venv/bin
IS_ROOT := $(filter 0,$(shell id -u))

.PHONY: test quick lint demo bench lab lock

test: lint lab  ## Every test. Without root, those that need none.
	@$(if $(IS_ROOT),,echo "Not root: leaving out the VM, container and firewall tests.")
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 15 $(if $(IS_ROOT),,-m "not root")

quick: .venv/ready  ## The tests that need no root and no other program.
	$(BIN)/pytest -q -n 2 tests/unit

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: lab
	$(BIN)/python -m lab.demo $(ARGS)

bench: lab
	$(BIN)/python -m lab.bench $(ONLY)

lab: .venv/ready
	$(BIN)/python -m lab.setup

lock:  ## Pin the newest versions of all dependencies.
	$(BIN)/uv pip compile -q pyproject.toml --group dev --python-version 3.11 --no-header --no-annotate -o requirements-dev.txt

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements-dev.txt uv
	$(BIN)/uv pip install -q -p .venv -r requirements-dev.txt -e .
	touch $@
