# Sourced by the launchers. `atprompt` runs the package with $PYTHON, else the active environment, else .venv.
set -euo pipefail
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENV="$ROOT/.venv"

# Stop unless the given Python is one that setup.py accepts.
require_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null && return
    local fix="Name a newer one, as in: PYTHON=python3.14 bash $0"
    if [[ "$1" == "$VENV/"* ]]; then
        fix="Remove $VENV, and run this again with a newer one, as in: PYTHON=python3.14 bash $0"
    fi
    echo "Error: atprompt needs Python 3.14 or later, and $1 is $("$1" --version 2>&1 | grep ^Python || echo missing). $fix" >&2
    exit 1
}

atprompt() {
    local python="${PYTHON:-python3}"
    if [[ -z "${PYTHON:-}" && -x "$VENV/bin/python" ]] && ! python3 -P -c 'import atprompt' 2>/dev/null; then
        python="$VENV/bin/python"
    fi
    require_python "$python"
    exec "$python" -P -m atprompt "$@"
}

# Create .venv with $PYTHON, else python3. A failure leaves nothing that a later run could take for an environment.
create_venv() {
    local python="${PYTHON:-python3}"
    require_python "$python"
    if ! "$python" -m venv "$VENV"; then
        rm -rf "$VENV"
        exit 1
    fi
}

# Install the checkout into .venv with the given extras, unless that is done and setup has not changed since.
set_up() {
    local stamp="$VENV/installed-${1:-core}"
    [[ -e "$VENV" || -L "$VENV" ]] || create_venv
    require_python "$VENV/bin/python"
    if [[ ! "$stamp" -nt "$ROOT/setup.py" || ! "$stamp" -nt "$ROOT/requirements.txt" ]]; then
        [[ -x "$VENV/bin/pip" ]] || "$VENV/bin/python" -m ensurepip --default-pip
        "$VENV/bin/python" -m pip install --editable "$ROOT${1:+[$1]}"
        touch "$stamp"
    fi
    PYTHON="$VENV/bin/python"
}
