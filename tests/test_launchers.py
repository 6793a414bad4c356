"""How the scripts choose a Python and make .venv, in a copy of the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "scripts", tmp_path / "scripts")
    return tmp_path


def python_that(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def old_python(path):
    """It runs `-c` code as version 3.13, and `-m venv` leaves a folder."""
    code = '"import sys; sys.version_info = (3, 13, 2); $2"'
    cases = f'--version) echo Python 3.13.2;; -c) "{sys.executable}" -c {code};; -m) mkdir "$3";; *) exit 2;;'
    return python_that(path, f'case "$1" in {cases} esac')


def launch(checkout, script, python):
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run(["bash", checkout / "scripts" / script], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize("script", ["quickstart.sh", "atprompt/sweep.sh"])
def test_an_old_python_is_refused_and_leaves_no_environment(checkout, script):
    error = launch(checkout, script, old_python(checkout / "old"))
    assert "3.14 or later" in error and "Python 3.13.2" in error and not (checkout / ".venv").exists()


def test_an_environment_of_an_old_python_is_neither_used_nor_removed(checkout):
    stale = old_python(checkout / ".venv/bin/python")
    assert f"Remove {checkout / '.venv'}" in launch(checkout, "quickstart.sh", sys.executable) and stale.exists()


def test_a_half_made_environment_is_not_left(checkout):
    without_ensurepip = python_that(checkout / "python", '[[ $1 == -c ]] || { mkdir "$3"; echo no pip >&2; exit 1; }')
    assert "no pip" in launch(checkout, "quickstart.sh", without_ensurepip) and not (checkout / ".venv").exists()
