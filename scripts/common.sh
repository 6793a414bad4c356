# Sourced by the launchers. `atprompt` runs the package with $PYTHON, else the active environment, else .venv.
set -euo pipefail
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

atprompt() {
    local python="${PYTHON:-python3}"
    if [[ -z "${PYTHON:-}" && -x "$ROOT/.venv/bin/python" ]] &&
        ! python3 -P -c 'import atprompt' 2>/dev/null; then
        python="$ROOT/.venv/bin/python"
    fi
    exec "$python" -P -m atprompt "$@"
}

# Install the checkout into .venv with the given extras, unless that is done and setup has not changed since.
set_up() {
    local stamp="$ROOT/.venv/installed-${1:-core}"
    if [[ ! "$stamp" -nt "$ROOT/setup.py" || ! "$stamp" -nt "$ROOT/requirements.txt" ]]; then
        [[ -x "$ROOT/.venv/bin/pip" ]] || "${PYTHON:-python3}" -m venv "$ROOT/.venv"
        "$ROOT/.venv/bin/python" -m pip install --editable "$ROOT${1:+[$1]}"
        touch "$stamp"
    fi
    PYTHON="$ROOT/.venv/bin/python"
}
