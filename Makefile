# `make pretrain` works in a new clone: it creates .venv if necessary.

pretrain: GIN ?= gin/recipes/quickstart.gin
finetune: GIN ?= gin/runs/finetune.gin
# Extras to install besides the tools for development, such as tpu or cuda.
EXTRAS ?=
VENV ?= .venv
PEERS ?= .venv-peers
WORKERS ?= --numprocesses=auto --maxprocesses=4 --dist=loadfile

PYTHON_VERSION := $(shell cat .python-version)
# $(call has_version,EXECUTABLE) succeeds if that interpreter is Python $(PYTHON_VERSION).
has_version = $(1) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null
CANDIDATES = python$(PYTHON_VERSION) python3 \
	$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/$(PYTHON_VERSION).*/bin/python)
# PYTHON, or the first interpreter of that version with ensurepip, from PATH or from pyenv.
BASE_PYTHON = $(or $(PYTHON),$(shell for p in $(CANDIDATES); do \
	$(call has_version,"$$p") && "$$p" -c 'import ensurepip' 2>/dev/null && echo "$$p" && break; done))

# $(call create_environment,DIRECTORY) keeps an environment of the right version, and otherwise
# creates one. It clears DIRECTORY only if that has a pyvenv.cfg and does not contain the checkout.
define create_environment
@$(call has_version,$(1)/bin/python) && exit 0; \
python='$(BASE_PYTHON)'; \
$(call has_version,"$$python") || \
	{ echo "t5jax needs Python $(PYTHON_VERSION). Set PYTHON= to its executable." >&2; exit 1; }; \
if test -z "$$(ls -A $(1) 2>/dev/null)"; then \
	"$$python" -m venv $(1); \
elif test -f $(1)/pyvenv.cfg && directory=$$(cd $(1) && pwd -P) && \
	case $$(pwd -P)/ in "$$directory"/*) false ;; esac; then \
	echo "Rebuilding $(1) with Python $(PYTHON_VERSION)."; \
	"$$python" -m venv --clear "$$directory"; \
else \
	echo "$(1) has no Python $(PYTHON_VERSION), and contains files that are not a virtual" \
		"environment's. Choose another directory." >&2; exit 1; \
fi
endef

UV := uv>=0.14.1,<1
comma := ,
# $(call flag,--name=,VARIABLE) is the flag with the variable's text as one shell word, if it is set.
flag = $(if $(value $(2)),$(1)'$(subst ','\'',$(value $(2)))')
INSTALLED := $(VENV)/.installed$(if $(EXTRAS),-$(EXTRAS))
T5JAX := $(VENV)/bin/python -m t5jax
TRAIN = $(T5JAX) train $(addprefix --gin_file=,$(GIN)) $(call flag,--gin.MODEL_DIR=,MODEL_DIR)

.PHONY: pretrain finetune eval install peers test test-slow lint format bench bench-gpu study constraints

pretrain: $(INSTALLED)
	$(TRAIN) $(ARGS)

finetune: $(INSTALLED)
	$(TRAIN) $(call flag,--gin.INITIAL_CHECKPOINT_PATH=,CHECKPOINT) $(ARGS)

eval: $(INSTALLED)
	$(T5JAX) eval $(call flag,--checkpoint=,CHECKPOINT) $(call flag,--task=,TASK) $(ARGS)

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt .python-version
	$(call create_environment,$(VENV))
	$(VENV)/bin/python -m pip install --quiet '$(UV)'
	$(VENV)/bin/python -m uv pip install --quiet --compile-bytecode \
		--editable '.[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]' --constraint constraints.txt
	@touch $@

# Transformers, CTranslate2 and the t5 package: the reference implementations, in their own environment.
peers: $(PEERS)/.installed

$(PEERS)/.installed: benchmarks/peers/requirements.txt .python-version
	$(call create_environment,$(PEERS))
	$(PEERS)/bin/python -m pip install --quiet '$(UV)'
	$(PEERS)/bin/python -m uv pip install --quiet --requirement $<
	$(PEERS)/bin/python -m uv pip install --quiet --no-deps --target $(PEERS)/t5 t5==0.9.4 babel==2.19.0
	@touch $@

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest $(WORKERS) $(ARGS)

test-slow: $(INSTALLED) peers
	$(VENV)/bin/python -m pytest $(WORKERS) -m slow $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy t5jax
	$(VENV)/bin/shellcheck launch/*.sh tests/fakes/*.sh

format: $(INSTALLED)
	$(VENV)/bin/ruff check --fix --exit-zero --quiet .
	$(VENV)/bin/ruff format .

bench: $(INSTALLED) peers
	$(VENV)/bin/python -m benchmarks --peers $(PEERS) $(ARGS)

# Installs nothing, so that it runs offline: with PYTHON, an installed $(VENV), or the host's python3.
bench-gpu:
	$(or $(PYTHON),$(shell test -x $(VENV)/bin/python -a -e $(VENV)/bin/t5jax && echo $(VENV)/bin/python),python3) \
		-m benchmarks.gpu $(ARGS)

study: $(INSTALLED)
	$(VENV)/bin/python -m benchmarks.study $(call flag,--data=,DATA) $(ARGS)

# Does not depend on $(INSTALLED): the old pins may conflict with new bounds in setup.cfg.
constraints:
	$(call create_environment,$(VENV))
	$(VENV)/bin/python -m pip install --quiet '$(UV)'
	$(VENV)/bin/python -m uv pip compile setup.cfg --extra dev --extra cuda --upgrade \
		--python-platform x86_64-manylinux_2_34 --quiet --no-header --no-annotate --output-file constraints.txt
