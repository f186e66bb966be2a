PYTHON ?= python3

# An environment for each version of Python, so that PYTHON= takes effect at once.
VERSION := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
DEMO := .venv-demo-$(VERSION)
DEV := .venv-dev-$(VERSION)
DJANGO := .venv-django-$(VERSION)

# Nothing that runs from here may reach AWS or a metadata address.
export AWS_EC2_METADATA_DISABLED := true
export AWS_ACCESS_KEY_ID := testing
export AWS_SECRET_ACCESS_KEY := testing
export AWS_DEFAULT_REGION := us-east-1
export AWS_ENDPOINT_URL := http://127.0.0.1:9

# The tests start many processes, and each would compile the package again without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

# These tests run the manual's samples, so they belong to `docs`.
MANUAL := tests/test_samples.py tests/test_docs.py tests/test_handlers_guide.py
PARALLEL := --numprocesses=auto --maxprocesses=8
SUITE := $(PARALLEL) --dist=loadfile $(addprefix --ignore=,$(MANUAL))
QUICK := $(SUITE) -m 'not slow and not install'

.PHONY: demo test test-all test-django test-install simulate mutants lint docs bench chaos restarts soak exactly-once \
	exactly-once-django limits

demo: $(DEMO)/installed
	@$(DEMO)/bin/trioruntime demo $(ARGS)

# A file or a test that ARGS names is run in one process, whether or not it is slow.
test: $(DEV)/installed
	$(DEV)/bin/pytest $(if $(findstring .py,$(ARGS)),,$(QUICK)) $(ARGS)

test-all: $(DEV)/installed
	$(DEV)/bin/pytest $(SUITE) --hypothesis-profile=full $(ARGS)

# Django 6 needs Python 3.12 or later. On an earlier one this fails.
test-django: $(DJANGO)/installed
	NEEDS_DJANGO_6=true $(DJANGO)/bin/pytest tests/django $(ARGS)

test-install: $(DEV)/installed
	$(DEV)/bin/pytest -m install tests/test_install.py tests/aws/test_oldest_botocore.py

simulate: $(DEV)/installed
	$(DEV)/bin/python -m tests.simulation $(ARGS)

mutants: $(DEV)/installed
	$(DEV)/bin/python -m tests.simulation.mutants $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	find src -name '*.py' -exec $(DEV)/bin/flake8-async --disable=ASYNC109,ASYNC127,ASYNC9 {} +
	$(DEV)/bin/lint-imports
	$(DEV)/bin/mypy

docs: $(DEV)/installed
	$(DEV)/bin/mkdocs build --strict
	$(DEV)/bin/pytest $(PARALLEL) $(MANUAL) $(ARGS)

bench: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks $(ARGS)

chaos restarts soak: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.$@ $(ARGS)

exactly-once: $(DEV)/installed
	$(DEV)/bin/python -m tests.exactly_once $(ARGS)

exactly-once-django: $(DEV)/installed
	$(DEV)/bin/python -m tests.exactly_once.shop $(ARGS)

limits: $(DEV)/installed
	$(DEV)/bin/python -m tests.limits.trial $(ARGS)

$(DEV)/installed: EXTRAS := [dev]
$(DJANGO)/installed: EXTRAS := [django,postgres,process,reload,testing]
$(DJANGO)/installed: TOOLS := gunicorn hypothesis psycopg-pool pytest-django pytest-timeout
$(DEMO)/installed $(DEV)/installed $(DJANGO)/installed: pyproject.toml constraints.txt
	@echo "Setting up $(@D)"
	@$(PYTHON) -m venv --clear $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint constraints.txt --editable '.$(EXTRAS)' $(TOOLS)
	@touch $@
