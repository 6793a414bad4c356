#!/usr/bin/env bash
# Install into .venv, then run the linter, the type checker and the tests. Arguments go to pytest.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
set_up dev,dask,dassl,llm,onnx
cd "$ROOT"
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy src trainers datasets
.venv/bin/pytest "$@"
