"""The default of `fit`: its choice of trainer, its estimate, its pile and its output folder."""

import json
import os
import shutil
from pathlib import Path

import fitted
import pytest
import timm
from fitted import CLASSES, IMAGES, picture, write_classes
from safetensors.torch import save_file
from scipy.stats import binomtest

import atprompt
from atprompt.backbones import weights
from atprompt.classifier import plan
from atprompt.images import contents, views

photos = fitted.photos  # a fixture


@pytest.fixture(autouse=True)
def towers(mini, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "DEFAULT_TOWERS", (mini, teacher))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "trainer"),
    [
        ({}, "Blend"),
        ({"epochs": 1}, "ATPBlend"),
        ({"attributes": ["size"], "settings": {"TRAINER.BLEND.STEPS": 1}}, "ATPBlend"),
        ({"settings": {"OPTIM.MAX_EPOCH": 1}}, "ATPBlend"),
    ],
)
def test_the_default_trains_on_everything_with_both_towers(photos, mini, teacher, options, trainer):
    classifier = atprompt.fit(photos, **options)
    assert repr(classifier) == f"Classifier({trainer} on {mini} + {teacher}, 4 classes)"
    assert classifier.evaluation.cross_validated and classifier.training_images == 40
    assert sorted(classifier.evaluation.paths) == sorted(map(str, photos.glob("[!_]*/[0-9].*")))


def test_a_given_backbone_works_alone_and_other_trainers_keep_theirs(photos, teacher):
    assert atprompt.fit(photos, backbone=teacher).checkpoint.settings[plan.TOWERS] == []
    assert "MODEL.BACKBONE.NAME" not in plan.Plan.of("CoOp", None, "fp16", {}, {}).settings


def test_other_trainers_hold_out_a_fifth_with_wilsons_interval(photos, mini):
    evaluation = atprompt.fit(photos, backbone=mini, trainer="ZeroshotCLIP").evaluation
    assert len(evaluation.labels) == 8 and not evaluation.cross_validated
    wilson = binomtest(8 - len(evaluation.mistakes), 8).proportion_ci(method="wilson")
    assert evaluation.interval == pytest.approx((100 * wilson.low, 100 * wilson.high))


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"trainer": "Blend", "epochs": 2}, "takes no epochs"),
        ({"precision": "int8"}, "not for fitting"),
        ({"trainer": "CoOp", "unlabelled": IMAGES}, "Only Blend"),
        ({"settings": {"TRAINER.BLEND.SELF_TRAIN": False}, "unlabelled": IMAGES}, "SELF_TRAIN"),
        ({"unlabelled": "nowhere"}, "does not exist"),
        ({"unlabelled": "."}, "no images"),
        ({"overwrite": True}, "`output`"),
    ],
)
def test_what_would_have_no_effect_is_refused(photos, options, why):
    with pytest.raises(atprompt.UserError, match=why):
        atprompt.fit(photos, **options)


def test_downloads_are_announced_before_any_weight_is_read(cli, photos, mini, monkeypatch):
    def stop(*_):
        raise atprompt.UserError("stopped")

    monkeypatch.setattr(weights, "to_download", lambda names: ["some/repository"])
    monkeypatch.setattr("atprompt.classifier.downloads.SIZES", {mini: "1.5 GB"})
    monkeypatch.setattr("atprompt.engine.models.load_backbone", stop)
    error = cli("fit", photos, fails="stopped")
    assert error.count("Downloading") == 2 and "about 1.5 GB" in error and not os.listdir()


def test_a_wrong_label_is_found_and_a_lone_image_is_not_scored(tmp_path):
    write_classes(tmp_path, "ab", 12)
    picture(0, 99).save(tmp_path / "b/stray.jpg")
    (tmp_path / "c").mkdir()
    picture(2, 0).save(tmp_path / "c/only.jpg")
    classifier = atprompt.fit(tmp_path)
    assert [each[:3] for each in classifier.evaluation.mislabelled] == [(str(tmp_path / "b/stray.jpg"), "b", "a")]
    assert len(classifier.evaluation.labels) == 25 and classifier.summary[-1].endswith("no other distinct image: 1.")


def cut_short(file):
    """A photo whose header is sound, and too large to be decoded before it is encoded."""
    picture(0, 98).resize((900, 700)).save(file)
    file.write_bytes(file.read_bytes()[:4000])


def test_the_pile_shapes_the_model_and_its_bad_files_are_named(cli, tmp_path):
    write_classes(tmp_path / "photos", "ab", 4)
    pile = write_classes(tmp_path / "pile", "xy", 10, first=20)
    (pile / "text.jpg").write_text("no")
    (pile / "gone.jpg").symlink_to("nowhere")
    cut_short(pile / "cut.jpg")
    out = cli("fit", "photos", "--unlabelled", pile)
    assert "23 unlabelled to self-train on" in out and "with no label" not in out
    assert all(name in out for name in ("text.jpg", "gone.jpg", "cut.jpg"))
    assert not atprompt.load("model").logits(IMAGES).allclose(atprompt.fit("photos").logits(IMAGES), atol=1e-3)
    saved = Path("model/model.safetensors").read_bytes()
    assert not any(part in saved for part in (bytes(tmp_path), b".jpg", b"JFIF", b"pile", b"photos"))

    shutil.move(pile / "x", "photos/new")
    cli("fit", "photos", "--unlabelled", "photos/new", "-o", "other", fails="also read as the class new")
    cut_short(tmp_path / "photos/a/cut.jpg")
    cli("fit", "photos", "-o", "other", fails="cut.jpg")
    assert not Path("other").exists()


def test_overwrite_decodes_only_what_is_new_and_replaces_only_our_files(cli, tmp_path, monkeypatch):
    write_classes(tmp_path / "photos", "ab", 4)
    cli("fit", "photos")
    write_classes(tmp_path / "photos", "abc", 1, first=70)
    Path("model/notes.txt").write_text("mine")
    opened, decoded, open_image, decode = [], [], contents.opened, views.decode
    monkeypatch.setattr(contents, "opened", lambda path: opened.append(path) or open_image(path))
    monkeypatch.setattr(views, "decode", lambda path, read: decoded.append(path) or decode(path, read))
    cli("fit", "photos", "--overwrite")
    assert {Path(path).name for path in opened + decoded} == {"70.jpg"}
    assert atprompt.load("model").classes == list("abc") and Path("model/notes.txt").read_text() == "mine"

    for name in ("model.safetensors", "results.json", "report.html"):
        ours = Path("model", name).read_bytes()
        Path("model", name).write_text("{}")
        cli("fit", "photos", "--overwrite", fails="not replaced")
        assert Path("model", name).read_text() == "{}"
        Path("model", name).write_bytes(ours)

    cli("fit", "photos", "--overwrite", "--shots", 1)  # which has no scores, so the old ones must go
    assert sorted(os.listdir("model")) == ["model.safetensors", "notes.txt", "results.json"]
    Path("model/confusion.png").write_text("mine")
    cli("fit", "photos", "--overwrite", fails="confusion.png")


def test_a_failed_overwrite_leaves_the_old_model_whole(cli, photos, tmp_path, monkeypatch):
    cli("fit", write_classes(tmp_path / "old", "ab", 4))
    before = {file: file.read_bytes() for file in Path("model").iterdir()}

    def full_disk(*_):
        raise OSError("No space left")

    with monkeypatch.context() as patch:
        patch.setattr(atprompt.Evaluation, "write_report", full_disk)
        cli("fit", photos, "--overwrite", fails="No space left")
    assert all(file.read_bytes() == content for file, content in before.items())
    cli("fit", photos, "--overwrite")
    assert [row["class"] for row in json.loads(Path("model/results.json").read_bytes())["per_class"]] == CLASSES
    assert set(Path("model").iterdir()) == before.keys()


def test_a_template_is_refused_where_no_tower_reads_it(photos, tmp_path):
    model = timm.create_model("test_vit")
    config = {"architecture": "test_vit", "num_features": model.num_features, "pretrained_cfg": model.pretrained_cfg}
    Path("config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), "model.safetensors")
    with pytest.raises(atprompt.UserError, match="no text tower to read a template"):
        atprompt.fit(photos, backbone=tmp_path, template="a scan of {}.")
