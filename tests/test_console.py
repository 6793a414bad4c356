"""What a run shows."""

import sys
from contextlib import redirect_stdout

from atprompt.console import logged


def test_a_log_that_outlives_its_console_goes_quietly(tmp_path, monkeypatch):
    complaints = []
    monkeypatch.setattr(sys, "unraisablehook", lambda error: complaints.append(str(error.exc_value)))
    with (tmp_path / "console.txt").open("w") as console, redirect_stdout(console), logged() as log:
        log.open(tmp_path / "log.txt")
        print("a line")
    del log
    assert not complaints
    assert (tmp_path / "console.txt").read_text() == (tmp_path / "log.txt").read_text() == "a line\n"
