#!/usr/bin/env bash
# Install into .venv, then run the linters, the type checker and the tests. Arguments go to pytest.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
set_up dev,dask,dassl,hf,llm,onnx
cd "$ROOT"
.venv/bin/ruff check .
.venv/bin/ruff format --check .
# The import linter reads the package as it is installed: with trainers/ and datasets/ inside it.
installed="$(mktemp -d)"
trap 'rm -rf "$installed"' EXIT
cp -r src/atprompt "$installed" && cp -r trainers datasets "$installed/atprompt"
PYTHONPATH="$installed" .venv/bin/lint-imports --no-cache
.venv/bin/mypy src trainers datasets
.venv/bin/pytest "$@"
[[ $# != 0 ]] || .venv/bin/pytest --gpu --simulated tests/test_simulated_gpu.py tests/test_gpu.py
