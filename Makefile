BIN := .venv/bin

.PHONY: demo test-unit test test-all test-sites lint bench setup

demo: setup
	$(BIN)/llenvs-ray run configs/demo.yaml

test-unit:
	@test -x $(BIN)/pytest || scripts/setup.sh python
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n 2 --loadscope-reorder tests/unit

test: setup
	@scripts/test.sh

test-all: setup
	@scripts/test.sh; status=$$?; scripts/test-all.sh && exit $$status

test-sites: setup
	@scripts/test-sites.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run $$(find benchmarks configs llenvs_ray scripts tests -name '*.sh')

bench: setup
	$(BIN)/python -m benchmarks

setup:
	@scripts/setup.sh
