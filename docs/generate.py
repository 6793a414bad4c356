"""Write the pages that are made from the code: python docs/generate.py"""

import ast
import inspect
import textwrap
from operator import attrgetter
from pathlib import Path

import atprompt
from atprompt.engine.reference import key_sheets

KEYS = """# Config keys

`atprompt keys` prints this page, and `atprompt keys TRAINER` one trainer's part. An automatic key, written `-1` or
`auto`, takes the value for the trainer, dataset and protocol from [`configs/settings.yaml`](../configs/settings.yaml).
[training.md](training.md#settings) says how to set them.

"""
PYTHON = """# The Python interface

Every name here is under `atprompt`. This page is made from their docstrings.
[classifier.md](classifier.md) explains them with examples.

"""
INTERFACE = {  # with the members that are meant for users
    "fit": "",
    "load": "",
    "Classifier": "classes attributes predict stream logits embed worth_labelling evaluate save",
    "Prediction": "",
    "Evaluation": "accuracy interval cross_validated calibration_error unknown_share mistakes per_class confusion "
    "to_json write_report draw",
    "Estimator": "__init__ fit predict predict_proba",
    "UserError": "",
}


def declaration(name):
    """The source of `atprompt.NAME` down to the end of its docstring. A property reads as an attribute."""
    member = attrgetter(name)(atprompt)
    getter = getattr(member, "fget", None) or getattr(member, "func", None)
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(getter or member)))
    (node,) = ast.parse(source).body
    has_docstring = ast.get_docstring(node) is not None
    last = node.body[0].end_lineno if has_docstring else node.body[0].lineno - 1
    lines = source.splitlines()[node.lineno - 1 : last]
    return "\n".join(["@property"] * bool(getter) + lines) + ("" if has_docstring else " ...")


def section(name, members):
    parts = [textwrap.indent(declaration(f"{name}.{member}"), "    ") for member in members.split()]
    return f"## {name}\n\n```python\n" + "\n\n".join([declaration(name), *parts]) + "\n```\n"


def pages():
    return {
        "keys.md": KEYS + "\n".join(sheet.markdown() for sheet in key_sheets()),
        "python.md": PYTHON + "\n".join(section(name, members) for name, members in INTERFACE.items()),
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
