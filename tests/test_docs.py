"""The docs' examples run, and their links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import open_clip
import plain
import pytest
from fitted import picture, write_classes
from manual import ROOT, commands, examples


def test_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "Run: python docs/generate.py"


def test_the_first_classifier(cli, mini, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("atprompt.classifier.plan.DEFAULT_TOWERS", (mini, teacher))
    make_data, use = examples("first-classifier.md")
    fit, move, refit, predict = commands("first-classifier.md")
    exec(make_data, {})
    assert "probably mislabelled" in cli(*fit[1:]) and "7-0.png" in Path("model/report.html").read_text("utf-8")
    subprocess.run(move, check=True)
    cli(*refit[1:])
    cli(*predict[1:])
    assert len(list(Path("sorted").glob("*/*.png"))) == 18 and Path("next.csv").is_file()
    exec(use, names := {})
    assert names["prediction"].label == "four"


def test_the_classifier_page(cli, mini, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("atprompt.classifier.plan.DEFAULT_TOWERS", (mini, teacher))
    made = plain.clip(mini), None, open_clip.image_transform(32, is_train=False)
    monkeypatch.setattr(open_clip, "create_model_and_transforms", lambda *args, **kwargs: made)
    write_classes(tmp_path / "photos", ["cat", "dog"], 6)
    write_classes(tmp_path / "more", ["cat", "dog"], 2, first=10)
    write_classes(tmp_path, ["new"], 3, first=20)
    picture(0, 77).save("cat.jpg")
    usage, estimator, onnx, weights = examples("classifier.md")
    exec(usage, names := {})
    assert names["logits"].shape == (3, 2) and names["scores"].accuracy == 100
    exec(estimator, names)
    assert names["accuracies"].mean() == 1

    cli("export", "saved", "-o", "model.onnx")
    assert len(onnx.splitlines()) <= 12
    without_pytorch = f"import sys; sys.modules['torch'] = None\n{onnx}"
    assert subprocess.check_output([sys.executable, "-c", without_pytorch], text=True).split()[0] == "cat"

    cli("fit", "photos", "-o", "prompt", "--trainer", "ATPKgCoOp", "--backbone", mini, "--epochs", 10)
    cli("export", "prompt", "-o", "weights.safetensors")
    exec(weights, names)
    assert plain.gap(names["logits"], names["atprompt"].load("prompt", "fp32").logits("cat.jpg")) < 1e-3


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
