#!/usr/bin/env bash
# Installs tokenloom with no extras into a clean environment outside the checkout, and runs the main job there.
#   tests/wheel.sh                  from a wheel that it builds
#   tests/wheel.sh git+file://$PWD  from that requirement instead
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"$root/.venv/bin/python" -m venv env
if [[ $# -eq 0 ]]; then
    env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
    set -- dist/*.whl
fi
env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$1"
export PATH="$scratch/env/bin:$PATH"

tokenloom --version
python "$root/examples/python_manual.py" manual.jsonl
tokenloom train --data.path manual.jsonl --out run --model.layers 1 --model.width 32 --train.steps 10
tokenloom generate run --prompt "A function" --max-tokens 5
tokenloom export run exported
tokenloom report run --out report.html
python -c '
import importlib.resources
from tokenloom.actions import ActionSpace
assert ActionSpace.preset("libero").width == 7
assert (importlib.resources.files("tokenloom") / "py.typed").is_file()
'
(tokenloom serve run 2>&1 || true) | grep -F 'pip install ".[serve]"'
echo "The installed package works."
