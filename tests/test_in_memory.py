"""Images and data that are no files, pickles, and the scikit-learn estimator."""

import io
import pickle
import tempfile

import fitted
import numpy as np
import pandas as pd
import plain
import pyarrow
import pytest
import torch
from fitted import IMAGES, picture, write_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import atprompt
from atprompt.images.in_memory import from_array

photos, model = fitted.photos, fitted.model  # fixtures


def test_every_form_of_an_image_gives_the_files_logits(model, photos):
    classifier, file = atprompt.load(model, "fp32"), photos / "train/1.jpg"
    array, content = np.array(Image.open(file)), file.read_bytes()
    tensor = ToTensor()(array).requires_grad_()
    forms = [str(file), Image.open(file), array, array / 255, array[None], tensor, tensor[None], content]
    with file.open("rb") as handle:
        for image in [
            *forms,
            bytearray(content),
            io.BytesIO(content),
            handle,
            np.array([str(file)]),
            pd.Series([file]),
        ]:
            assert torch.equal(classifier.logits(image), classifier.logits(file))
    assert classifier.predict(array)[0].image is array


def test_frames_that_share_a_buffer_stay_distinct(model):
    def camera(images, frame):
        for image in images:
            frame[:] = image
            yield frame

    classifier = atprompt.load(model)
    assert torch.equal(classifier.logits(camera(IMAGES, np.empty((36, 40, 3), np.uint8))), classifier.logits(IMAGES))
    greys = [image.convert("L") for image in IMAGES]
    sharing = map(Image.fromarray, camera(greys, np.empty((36, 40), np.uint8)))  # PIL does not copy greyscale
    assert torch.equal(classifier.logits(sharing), classifier.logits(greys))


def test_pil_images_may_be_closed_once_yielded_and_a_damaged_one_is_skipped(model, photos):
    files = sorted(photos.glob("=cmd/*"))[:2]

    def opening():
        for file in [io.BytesIO(files[0].read_bytes()[:-100]), *files]:
            with Image.open(file) as image:
                yield image

    classifier, skipped = atprompt.load(model), []
    probabilities = [each.probabilities for each in classifier.stream(opening(), skipped=skipped)]
    assert probabilities == [each.probabilities for each in classifier.predict(files)] and len(skipped) == 1


@given(st.integers(5, 9), st.integers(5, 9), st.sampled_from([1, 3, 4]), st.booleans(), st.booleans())
def test_an_array_keeps_its_pixels(height, width, channels, channels_first, as_floats):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, channels), np.uint8)
    array = pixels.transpose(2, 0, 1) if channels_first else pixels
    assert np.array_equal(from_array(array.astype(np.float16) / 255 if as_floats else array), pixels.squeeze())


@pytest.mark.parametrize(
    ("image", "why"),
    [
        (np.zeros((3, 8, 3), np.uint8), "first or last"),
        (np.zeros((8, 8, 8), np.uint8), r"list\(array\)"),
        (np.full((8, 8, 3), 200.0), "floats from 200"),
        (torch.full((3, 8, 8), -1.5), "normalisation"),
        (np.full((8, 8, 3), np.nan), "floats from nan"),
        (np.full((8, 8, 3), 300), "integers from 300"),
        (np.zeros(64), "shape"),
        (b"no image" * 999, "given as 7,992 bytes"),
        (io.StringIO("text"), "open as text"),
        ([7], "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unclear_images_are_refused_with_the_cause(model, image, why):
    with pytest.raises(atprompt.UserError, match=why):
        atprompt.load(model).predict(image)


def test_every_form_of_data_gives_the_folders_model(mini, tmp_path, monkeypatch):
    folder = write_classes(tmp_path / "photos", ["cat", "dog"], 4)
    monkeypatch.chdir(folder)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    files = sorted(folder.glob("*/*"))
    labels, images = [file.parent.name for file in files], [Image.open(file) for file in files]
    forms = [
        (files, labels),
        (np.stack(images), np.array(labels)),
        ([file.read_bytes() for file in files], pd.Series(labels)),
        ({"cat": "cat", "dog": images[4:]},),
        (zip(images, labels),),
        (ImageFolder(folder, ToTensor()),),
        (pd.DataFrame({"file": [file.relative_to(folder) for file in files], "label": labels}),),
        (pyarrow.table({"file": list(map(str, files)), "label": labels}),),
        (pd.DataFrame({"image": images, "label": labels}),),
    ]
    expected = atprompt.fit(folder, backbone=mini, precision="fp32").logits(IMAGES)
    for arguments in forms:
        classifier = atprompt.fit(*arguments, backbone=mini, precision="fp32")
        assert classifier.classes == ["cat", "dog"]
        torch.testing.assert_close(classifier.logits(IMAGES), expected, atol=1e-3, rtol=0)
    assert not list(scratch.rglob("*.png"))


def test_images_in_memory_are_named_by_place_and_keep_their_thumbnails(mini):
    images = [picture(label, index) for label in range(2) for index in range(8)]
    labels = ["b", None, *"a" * 6, *"b" * 8]
    classifier = atprompt.fit(images, labels, unlabelled=[picture(1, 30), b"junk"], backbone=mini)
    assert "2 unlabelled" in classifier.summary[1] and "unlabelled image 1" in classifier.summary[2]
    assert classifier.evaluation.mistakes[0].path == "image 0"
    assert "data:image/jpeg" in classifier.evaluation._repr_html_()
    assert classifier.evaluate([*IMAGES[:2], images[2]], labels=["a", "b", "a"]).paths == ["image 0", "image 1"]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ((IMAGES, ["a", "b"]), "more images"),
        ((IMAGES[:1], ["a", "b"]), "only 1 images"),
        ((IMAGES,), "images with `labels`"),
        ((IMAGES, np.eye(4)), "one name or number"),
        (([IMAGES[0], b"junk"], ["a", "b"]), "given as image 1"),
        (({"a": IMAGES, "b": []},), "'b' has no images"),
        ((7,), "not int"),
        ((IMAGES, 7), "one label for each image"),
        (({"train": IMAGES[:2], "test": IMAGES[2:]},), "look like splits"),
    ],
)
def test_bad_data_is_refused(mini, arguments, why):
    with pytest.raises(atprompt.UserError, match=why):
        atprompt.fit(*arguments, backbone=mini)


def test_names_may_be_arrays_and_a_column_an_integer(mini):
    for names in (np.array(["red", "green"]), pd.Series(["green", "red"], index=[1, 0])):
        classifier = atprompt.fit(IMAGES[:2], [0, 1], class_names=names, backbone=mini)
        assert classifier.predict(IMAGES[0], iter(names))[0].label == "red"
    assert atprompt.load(mini, classes=np.array(["cat", "dog"])).classes == ["cat", "dog"]
    frame = pd.DataFrame({"image": IMAGES[2:], "colour": ["red", "green"], "view": ["top", "side"]})
    assert classifier.evaluate(frame, label_column=2).labels == [1, 0]


def test_a_pickle_holds_the_checkpoint_alone(photos, mini):
    classifier = atprompt.fit(photos, backbone=mini, precision="fp32")
    pickled = pickle.dumps(classifier)
    assert len(pickled) < 50_000 and bytes(photos) not in pickled
    assert torch.equal(pickle.loads(pickled).logits(IMAGES), classifier.logits(IMAGES))


def test_embeddings_are_the_backbones_unit_features(model, mini):
    transform = plain.open_clip.image_transform(32, is_train=False)
    expected = plain.clip(mini).encode_image(torch.stack([transform(image) for image in IMAGES]), normalize=True)
    assert plain.gap(atprompt.load(model, "fp32").embed(IMAGES), expected) < 1e-4


@pytest.mark.parametrize("classes", [["red", "green", "Blue"], [10, 2, -1], ["Cat", "cat", ""], [True, False]])
def test_the_estimator_takes_labels_of_any_type(mini, classes):
    images = np.stack([picture(label, index) for label in range(len(classes)) for index in range(6)])
    estimator = atprompt.Estimator(backbone=mini).fit(images, np.repeat(classes, 6))
    tests = IMAGES[: len(classes)]
    assert estimator.predict(tests).tolist() == classes and estimator.classes_.tolist() == sorted(classes)
    assert estimator.predict_proba(tests).sum(1) == pytest.approx(1)
    assert ("red" in estimator.classifier_.classes) != ("class 0" in estimator.classifier_.classes)
    assert pickle.loads(pickle.dumps(estimator)).score(tests, classes) == 1
    with pytest.raises(NotFittedError):
        clone(estimator).predict(tests)


def test_the_estimator_in_a_pipeline_under_cross_validation(mini):
    keys = np.array([(label, index) for label in range(2) for index in range(8)])
    drawing = FunctionTransformer(lambda rows: [picture(*row) for row in rows])
    pipeline = make_pipeline(drawing, atprompt.Estimator(backbone=mini, class_names=["red", "green"]))
    assert cross_val_score(pipeline, keys, keys[:, 0], cv=2, scoring="roc_auc").tolist() == [1, 1]
    assert pipeline.fit(keys, keys[:, 0])[-1].classifier_.classes == ["green", "red"]
