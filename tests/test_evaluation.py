"""An evaluation's scores, and its report."""

import base64
import io
from pathlib import Path

import fitted
import numpy as np
import pytest
from bs4 import BeautifulSoup
from fitted import CLASSES, picture, write_classes
from PIL import Image
from sklearn.calibration import calibration_curve

import atprompt
from atprompt.classifier.evaluation import Evaluation, Mistake

photos, model = fitted.photos, fitted.model  # fixtures


def test_calibration_error_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    confidences = rng.uniform(0, 1, 500)
    correct = rng.random(500) < confidences**2
    evaluation = Evaluation(["a", "b"], [1] * 500, correct.astype(int).tolist(), confidences=confidences.tolist())
    accuracies, means = calibration_curve(correct, confidences, n_bins=15, strategy="uniform")
    sizes = np.bincount((15 * confidences).astype(int))
    assert evaluation.to_json()["calibration_error"] == pytest.approx(100 * sizes @ np.abs(accuracies - means) / 500)


def test_evaluate_agrees_with_predict_and_with_the_bare_backbone(model, mini, tmp_path):
    classifier = atprompt.load(model, "fp32")
    evaluation = classifier.evaluate(write_classes(tmp_path, CLASSES, 3, first=60))
    predictions = classifier.predict(evaluation.paths)
    assert evaluation.confidences == pytest.approx([each.probabilities[each.label] for each in predictions], abs=1e-4)
    assert evaluation.unknown == [each.unknown for each in predictions]
    zero_shot = atprompt.load(mini, "fp32").logits(evaluation.paths, CLASSES).argmax(1)
    assert evaluation.zero_shot.predictions == zero_shot.tolist()


def test_names_stay_text_and_the_page_is_self_contained(tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)> {{ 7 * 7 }}']
    picture(0, 0).save(file := tmp_path / "<i>.png")
    suspect = Mistake(str(file), *names, 0.9)
    paths = [str(file), str(tmp_path / "gone.png")]
    evaluation = Evaluation(names, [0, 1], [1, 0], paths, [0.9, 0.6], summary=names, mislabelled=[suspect])
    evaluation.write_report(tmp_path / "report.html")
    for html in ((tmp_path / "report.html").read_text(encoding="utf-8"), evaluation._repr_html_()):
        page = BeautifulSoup(html, "html.parser")
        assert not page.select("script, i, link, [href], [onerror]") and all(name in page.text for name in names)
        sources = [image["src"].removeprefix("data:image/jpeg;base64,") for image in page.select("img")]
        assert [Image.open(io.BytesIO(base64.b64decode(source))).size for source in sources] == [(40, 36)] * 2


def test_the_report_is_bounded(tmp_path):
    picture(0, 0).save(file := tmp_path / "0.png")
    labels, predictions = np.random.default_rng(0).integers(0, 10_000, (2, 100_000)).tolist()
    evaluation = Evaluation(list(map(str, range(10_000))), labels, predictions, [str(file)] * 100_000, [0.5] * 100_000)
    evaluation.write_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 300_000 and len(repr(evaluation).splitlines()) < 50


def test_evaluate_replaces_only_its_own_report(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["evaluate", model, write_classes(tmp_path / "more", CLASSES, 1, first=60)]
    assert "95% interval" in cli(*command) and "Report: report.html" in cli(*command)
    Path("report.html").write_text("<!doctype html>mine")
    cli(*command, fails="--report")
    cli(*command, "--report", "out/other.html")
    assert Path("report.html").read_text() == "<!doctype html>mine" and Path("out/other.html").is_file()
