"""PromptKD's two recipes: who gets which, and the closed-form start."""

import json

import pytest
import torch
from miniatures import NAMES, picture, small, write_classes
from sklearn.linear_model import Ridge
from torch.nn import functional as F

import atprompt
from atprompt.engine.configure import applicable, merge
from atprompt.engine.resolve import resolve
from atprompt.runs.checkpoint import Checkpoint
from atprompt.trainers.promptkd import RECIPE
from atprompt.trainers.promptkd_projector import LENGTH, RIDGE, Projector


@pytest.mark.parametrize("views", [20, 200])  # fewer than the features, and more
def test_a_fitted_projector_is_the_ridge_regression(views):
    torch.manual_seed(0)
    student = torch.randn(views, 32) + 2
    teacher = student @ torch.randn(32, 48) + torch.randn(views, 48)
    projector = Projector(32, 48)
    projector.fit(student, teacher)
    ridge = Ridge(RIDGE * student.var(0, correction=0).sum().item()).fit(student, F.normalize(teacher))
    unseen = 0.3 * torch.randn(10, 32) + 2  # near enough for the ReLU to pass all
    expected = torch.tensor(ridge.predict(unseen)).float()
    torch.testing.assert_close(projector.eval()(unseen) / LENGTH, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(projector.eval()(student), projector.train()(student), atol=0.01, rtol=0)


def test_a_projector_fitted_to_one_picture_gives_its_feature():
    projector, student, teacher = Projector(4, 3), torch.ones(8, 4), torch.tensor([[1.0, 2, -2]] * 8)
    projector.fit(student, teacher)
    torch.testing.assert_close(F.normalize(projector(student)), teacher / 3)


@pytest.mark.parametrize(
    ("dataset", "settings", "expected"),
    [
        ("EuroSAT", {"DATASET.SUBSAMPLE_CLASSES": "base"}, "release"),
        ("ImageNet", {"DATASET.NUM_SHOTS": 16}, "release"),
        ("EuroSAT", {"TRAINER.PROMPTKD.MAX_UNLABELED": 100}, "fitted"),
        ("EuroSAT", {"TRAINER.PROMPTKD.MAX_UNLABELED": 100, RECIPE: "release"}, "release"),
        ("ImageFolder", {}, "fitted"),
    ],
)
def test_the_papers_runs_keep_the_releases_recipe(dataset, settings, expected, tmp_path):
    run = {"TRAINER.NAME": "ATPPromptKD", "DATASET.NAME": dataset, "OUTPUT_DIR": str(tmp_path)}
    assert expected == resolve(merge([run, settings])).TRAINER.PROMPTKD.RECIPE


def test_a_short_fit_comes_near_its_teacher(mini, teacher, tmp_path):
    folder = write_classes(tmp_path / "images", NAMES[:4], 8)
    settings = applicable("PromptKD", small(teacher)) | {"TRAINER.PROMPTKD.MAX_UNLABELED": 0}
    unseen = [picture(label, 99) for label in range(4)]

    def divergence(**more):
        student = atprompt.fit(folder, trainer="PromptKD", backbone=mini, epochs=4, settings=settings | more)
        master = atprompt.Classifier(student.model.teacher, student.model.state.teacher)
        ours, theirs = (model.logits(unseen).log_softmax(1) for model in (student, master))
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    assert divergence() < divergence(**{RECIPE: "release"}) / 10


def test_a_run_from_a_saved_student_keeps_its_projector(build, tmp_path):
    build("PromptKD").train()
    saved = Checkpoint.read(tmp_path / "run/model.safetensors").tensors
    later = build("PromptKD", OUTPUT_DIR=str(tmp_path / "later"), **{"MODEL.INIT_WEIGHTS": str(tmp_path / "run")})
    later.prepare()
    torch.testing.assert_close(later.model.state_dict(), saved, atol=0, rtol=0)


def test_a_run_saved_without_a_recipe_had_the_releases(train, tmp_path):
    train("PromptKD", **{RECIPE: "release"})
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["settings"][RECIPE]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert "finished already" in train("PromptKD")
    train("PromptKD", **{RECIPE: "fitted"}, fails="RECIPE is 'release' there and 'fitted' here")
    train("PromptKD", "--retrain")
    assert Checkpoint.read(tmp_path / "run/model.safetensors").settings[RECIPE] == "fitted"
