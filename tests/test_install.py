"""A plain install has none of the extras, though the tests run with all of them."""

import ast
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from miniatures import write_classes
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
GUARDED = {  # imported only once they are known to be there
    "dassl": {"host/__init__.py"},
    "onnxruntime": {"backbones/onnx_int8.py"},
    "triton": {"backbones/kernels.py", "images/resample.py"},
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_library_that_the_package_imports_is_required():
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    required = {canonicalize_name(Requirement(line.partition("#")[0]).name) for line in lines}
    installed = {"atprompt", *sys.stdlib_module_names} | {
        module for module, names in packages_distributions().items() if required & set(map(canonicalize_name, names))
    }
    others = {}
    for folder in (ROOT / "src/atprompt", ROOT / "trainers", ROOT / "datasets"):
        for file in folder.rglob("*.py"):
            for module in set(imports_of(file)) - installed:
                others.setdefault(module, set()).add(file.relative_to(folder).as_posix())
    assert others == GUARDED


@pytest.mark.parametrize("module", ["onnxruntime", "onnxscript"])
def test_export_names_the_extra_that_it_needs(cli, mini, monkeypatch, tmp_path, module):
    monkeypatch.setitem(sys.modules, module, None)
    photos = write_classes(tmp_path / "photos", ["cat", "dog"], 3)
    cli("fit", photos, "-o", "model", "--backbone", mini, "--trainer", "CoOp", "--epochs", 1)
    cli("export", "model", "-o", "model.onnx", fails="pip install '.[onnx]'")
    assert not (tmp_path / "model.onnx").exists()


def test_workers_name_the_extra_that_they_need(cli, data, mini, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    grid = ["--root", data, "--datasets", "eurosat", "--backbone", mini]
    cli("sweep", *grid, "--workers", 2, fails="pip install '.[dask]'")
