# Every target sets up what it needs. Only Python 3.11+ and make are assumed.
PYTHON ?= python3
BIN := .venv/bin
WORKERS := -n auto --maxprocesses 4 --dist loadgroup --durations 10

.PHONY: demo test test-slow test-findings test-oldest bench bench-peers bench-limits bench-pages bench-demo

demo: .venv/.demo
	$(BIN)/unmix demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(WORKERS)

test-slow: .venv/.dev .venv-peers/.steering
	.venv-peers/bin/pytest -m peers tests/test_peer*.py
	$(BIN)/pytest -m slow $(WORKERS)

test-findings: .venv/.dev
	$(BIN)/pytest -m findings $(WORKERS)

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest

bench: .venv/.dev
	$(BIN)/python benchmarks/commands.py

bench-limits: .venv/.demo
	$(BIN)/python benchmarks/limits.py

bench-peers: .venv-peers/.steering
	missed=0; for script in step runs steering patching phases; do \
	  .venv-peers/bin/python benchmarks/$$script.py || missed=1; \
	done; exit $$missed

bench-pages: .venv/.demo .venv-dashboard/.installed
	$(BIN)/python benchmarks/dashboards.py .venv-dashboard/bin/python

bench-demo: .venv/.demo
	$(BIN)/python benchmarks/job.py demo

# torch goes first, so that no other package picks a different build of it.
define environment
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.13.0
	$(@D)/bin/pip install -q $(1)
	touch $@
endef

.venv/.demo .venv/.dev: pyproject.toml requirements/dev.txt
	$(call environment,-c requirements/dev.txt -e '.[$(subst .,,$(@F))]')

.venv-%/.installed: pyproject.toml requirements/%.txt
	$(call environment,-r requirements/$*.txt -e .)

.venv-dashboard/.installed: requirements/dashboard.txt
	$(call environment,-r $<)
	$(@D)/bin/pip uninstall -qy torchvision torchaudio  # unused, and may not match this torch

# It asks for transformers 4, and works with 5.
.venv-peers/.steering: .venv-peers/.installed
	$(@D)/bin/pip install -q --no-deps steering-vectors==0.12.2
	touch $@
