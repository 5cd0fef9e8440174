PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo robot-demo test wheel install-check compat lerobot-check gguf-check gpu-check chaos fuzz lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[robot,cameras,transformers,eval,gguf,plot,sim,serve,s3,track,dev]"
	touch $@

# Trains on Python's own reference manual, which ships with the interpreter.
demo: install
	$(BIN)/python examples/python_manual.py runs/python-manual.jsonl
	$(BIN)/tokenloom train examples/demo.toml --data.path runs/python-manual.jsonl --out runs/demo
	$(BIN)/tokenloom generate runs/demo --prompt "A function" --max-tokens 120 --temperature 0.6
	@echo

# Records Meta-World's scripted expert, trains a policy on it, and runs that on goals it has not seen.
# Without a screen, the film needs MUJOCO_GL=egl or MUJOCO_GL=osmesa.
PICK_PLACE = --env Meta-World/MT1 --options '{"env_name": "pick-place-v3", "num_goals": 1, "width": 240, "height": 240}'
robot-demo: install
	test -d runs/pick-place-data || $(BIN)/python examples/record_metaworld.py runs/pick-place-data
	$(BIN)/tokenloom train examples/metaworld.toml --data.path runs/pick-place-data --out runs/pick-place
	$(BIN)/tokenloom rollout runs/pick-place $(PICK_PLACE) --max-steps 200 --episodes 20
	-$(BIN)/tokenloom rollout runs/pick-place $(PICK_PLACE) --max-steps 80 --episodes 4 --video runs/pick-place.gif

# The tests start many processes, and each would compile the source again where Python may not cache bytecode.
test: install
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --quiet

# Checks this code against the released commit. Select some cases with: make compat CASES="sft policy*"
compat: install
	$(BIN)/python tests/compat/check.py $(CASES)

# Checks the LeRobot plugin against the real LeRobot. RUN is a policy trained with examples/pusht-pixels.toml.
# LEROBOT_PYTHON is the Python of an environment that has LeRobot. Without it, one is made with Python 3.12.
lerobot-check: install
	$(BIN)/python tests/lerobot/check.py $(CASES) $(if $(RUN),--run $(RUN)) $(if $(LEROBOT_PYTHON),--python $(LEROBOT_PYTHON))

# Checks GGUF exports against the real llama.cpp and Ollama, which are on PATH or in the folders of LLAMA_BIN.
# Select some cases with CASES="pretrained variants", or check a model of your own with MODEL=runs/tuned.
gguf-check: install
	$(BIN)/python tests/llama_cpp/check.py $(CASES) $(if $(MODEL),--model $(MODEL))

# Installs nothing, and ends within 9 minutes. DEVICE=cpu runs the same checks at tiny sizes.
# Select some with: make gpu-check CASES="learn/* memory"
gpu-check:
	set -f; $(PYTHON) tests/gpu/check.py $(CASES) $(if $(DEVICE),--device $(DEVICE)) $(if $(JOBS),--jobs $(JOBS)) $(if $(PEAK),--peak $(PEAK))

# Up to an hour on two cores.
chaos: install
	$(BIN)/pytest -m slow --quiet
	$(BIN)/python tests/chaos.py
	$(BIN)/python tests/chaos.py 100 --mirror s3
	$(BIN)/python tests/chaos.py 100 --mirror file

fuzz: install
	$(BIN)/python tests/fuzz.py

wheel:
	$(PYTHON) tests/install/check.py wheel

# Every case, or only some, as in: make install-check CASES="serve lowest"
# PyTorch is the version in constraints.txt, unless TORCH names another.
install-check:
	$(PYTHON) tests/install/check.py $(CASES) $(if $(TORCH),--torch $(TORCH))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
