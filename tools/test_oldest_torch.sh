#!/usr/bin/env bash
# Run the tests on the oldest torch that pyproject.toml allows.
# usage: tools/test_oldest_torch.sh [PYTEST_ARGUMENT...]     OLDEST_VENV names the environment, which takes about 6 GB
set -euo pipefail
cd "$(dirname "$0")/.."

oldest=$(sed -n 's/^ *"torch>=\([0-9.]*\)",$/\1/p' pyproject.toml)
venv=${OLDEST_VENV:-.venv-oldest}
[ -d "$venv" ] || python3 -m venv "$venv"
"$venv/bin/pip" install -q "torch==$oldest" -e ".[test]"
"$venv/bin/python" -c 'import torch; print("torch", torch.__version__)'

"$venv/bin/python" -m pytest -n 2 "$@"
