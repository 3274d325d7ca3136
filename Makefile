PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

# The tests of the mathematics, the settings and single runs. The rest take ten minutes more.
QUICK := algorithm cli config policy storage tasks evaluation test_diffs.py test_interface.py \
	$(patsubst %,backends/test_%.py,distributions learners losses) \
	$(patsubst %,envs/test_%.py,adapt frames validation) \
	$(patsubst %,run/test_%.py,best metrics mishaps train) doctor/test_doctor_audit.py
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo lint quick test pytest long plain pin rules doctor envs bench kills policy scores pong recurrent tuning recipes

demo: .venv/with-render
	$(BIN)/upslope train CartPole-v1 --out $(DEMO)
	$(BIN)/upslope eval $(DEMO) --gif $(DEMO)/play.gif

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	$(PYTEST) $(QUICK:%=tests/%)

test: lint pytest

pytest: .venv/with-dev
	$(PYTEST)

long: .venv/with-dev
	$(PYTEST) -m long

plain:
	$(PYTHON) -m venv --clear .venv-plain
	.venv-plain/bin/python -m pip install --quiet --constraint constraints.txt .
	.venv-plain/bin/python tests/plain_install.py

pin: .venv/with-dev
	$(BIN)/python tests/helpers/pins.py

rules: .venv/with-upslope
	$(BIN)/python -c 'from upslope.doctor.pages import manual; print(manual())' > docs/rules.md

doctor: .venv/with-bench
	$(BIN)/python benchmarks/doctor.py benchmarks/report_cases/*
	$(BIN)/python benchmarks/doctor.py benchmarks/doctor_cases/*
	$(BIN)/python benchmarks/repairs.py

envs: .venv/with-bench
	$(BIN)/python benchmarks/env_check.py sound
	$(BIN)/python benchmarks/env_check.py cases
	$(BIN)/python benchmarks/verdict_cost.py

bench: .venv/with-peers
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/solving.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/startup.py --cold --rounds 3
	$(BIN)/python benchmarks/breakdown.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/scaling.py

kills: .venv/with-upslope
	$(BIN)/python benchmarks/kills.py

policy: .venv/with-bench
	$(BIN)/python benchmarks/good_policy.py time
	$(BIN)/python benchmarks/good_policy.py time --contestants "SB3 SAC" --seeds 1 --limit 300 --out runs/sac \
		--envs Pendulum-v1 InvertedDoublePendulum-v5 MountainCarContinuous-v0 HalfCheetah-v5 Hopper-v5
	$(BIN)/python benchmarks/good_policy.py scores
	$(BIN)/python benchmarks/good_policy.py million --first-seed 5000
	$(BIN)/python benchmarks/good_policy.py unseen
	$(BIN)/python benchmarks/good_policy.py ablation
	$(BIN)/python benchmarks/good_policy.py collapse
	$(BIN)/python benchmarks/good_policy.py precision

scores: .venv/with-bench
	$(BIN)/python benchmarks/scores.py
	$(BIN)/python benchmarks/questions.py

pong: .venv/with-bench
	$(BIN)/python benchmarks/pixels.py
	$(BIN)/python benchmarks/pong.py
	$(BIN)/python benchmarks/pong.py --algorithms ppo --seeds 4000 --env ALE/Pong-v5

recurrent: .venv/with-bench
	$(BIN)/python benchmarks/mixed_actions.py
	$(BIN)/python benchmarks/recurrent.py defaults
	$(BIN)/python benchmarks/recurrent.py peer --seeds 3
	$(BIN)/python benchmarks/recurrent.py speed
	$(BIN)/python benchmarks/recurrent.py cells --seeds 3

tuning: .venv/with-bench
	$(BIN)/python benchmarks/tracking.py
	$(BIN)/python benchmarks/tuning.py weak
	$(BIN)/python benchmarks/tuning.py defaults
	$(BIN)/python benchmarks/shared_study.py

recipes: .venv/with-torch
	$(BIN)/python benchmarks/applied.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Upslope needs Python 3.11 or later. Name one: make PYTHON=python3.11 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv

.venv/with-upslope: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/with-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Upslope into .venv, with its $* extra."
	$(INSTALL) '.[$*]'
	@touch $@
