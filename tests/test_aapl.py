import json
import math
import shutil

import numpy as np
import pytest
import torch
from miniatures import picture, write_classes
from scipy import ndimage
from sklearn.metrics import silhouette_score
from torchvision.transforms import functional as TF

from atprompt.attributes.profiles import profile_run
from atprompt.backbones.sources import Preprocess
from atprompt.images.augment import AUGMENTATIONS, DRAWS, NAMES, augmented
from atprompt.images.crops import Crop
from atprompt.images.views import ImageSet
from atprompt.runs.checkpoint import Checkpoint


def jitter(x, draws, *ranges):
    adjust = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]
    for index in np.argsort(draws[4:8]):
        if index < len(ranges):
            x = adjust[index](x, ranges[index][0] + draws[index] * (ranges[index][1] - ranges[index][0]))
    return x


def cutout(x, draws):
    for draw in draws[:10]:
        aspect = 0.3 * 11**draw
        height, width = round(math.sqrt(224**2 / 2 * aspect)), round(math.sqrt(224**2 / 2 / aspect))
        if max(height, width) < 224:
            return TF.erase(x, int(draws[10] * (225 - height)), int(draws[11] * (225 - width)), height, width, 0)
    return x


def sobel(x, _):
    return torch.tensor(
        np.array([np.hypot(*(ndimage.sobel(c, axis, mode="mirror") for axis in (0, 1))) for c in x.numpy()])
    )


THEIRS = {
    "jitter_red": lambda x, d: jitter(x, d, (0, 2.5), (0, 2), (0, 2), (-0.2, 0.2)),
    "jitter_green": lambda x, d: jitter(x, d, (0, 2), (0, 2), (0, 2.5)),
    "jitter_blue": lambda x, d: jitter(x, d, (0, 2), (0, 2), (0, 2), (-0.5, 0.5)),
    "grayscale": lambda x, _: TF.rgb_to_grayscale(x, 3),
    "blur": lambda x, d: TF.gaussian_blur(x, 3, 0.1 + 1.9 * float(d[0])),
    "hflip": lambda x, _: TF.hflip(x),
    "vflip": lambda x, _: TF.vflip(x),
    **{f"rotate{angle}": lambda x, _, angle=angle: TF.rotate(x, angle) for angle in (90, 180, 270)},
    "crop": lambda x, _: TF.crop(x, 30, 30, 224, 224),
    "cutout": cutout,
    "sobel": sobel,
}


@pytest.mark.parametrize("name", [name for name in NAMES if name != "noise"])
def test_augmentations_equal_torchvisions_or_scipys(name):
    torch.manual_seed(0)
    images, draws = torch.randn(16, 3, 224, 224), np.random.default_rng(0).random((16, DRAWS))
    theirs = torch.stack([THEIRS[name](image, row) for image, row in zip(images, draws)])
    torch.testing.assert_close(AUGMENTATIONS[name](images, draws), theirs, atol=2e-4, rtol=0)


def test_noise_is_standard_normal():
    added = AUGMENTATIONS["noise"](torch.ones(4, 3, 64, 64), np.full((4, DRAWS), 0.3)) - 1
    assert abs(added.mean()) < 0.02 and abs(added.std() - 1) < 0.02 and not torch.equal(added[0], added[1])


def test_each_view_gets_its_own_augmentation_in_the_chosen_space():
    how, images = (
        Preprocess(32, (0.5,) * 3, (0.25,) * 3),
        ImageSet([picture(i, 0) for i in range(3)], torch.device("cpu")),
    )
    kinds, seeds = np.array([NAMES.index("vflip"), -1, NAMES.index("crop")]), np.arange(3, dtype=np.uint64)
    clean = images.centred().pixels(how)
    for pixel_space, fill in [(False, 0), (True, -2)]:
        ours = augmented(images.centred(), kinds, seeds, pixel_space).pixels(how)
        torch.testing.assert_close(ours[:2], torch.stack([clean[0].flip(1), clean[1]]))
        assert ours[2, :, -1].unique().tolist() == [fill]


# Deltas of (0, 0), (0, 1), (3, 0) and (3, 0.5) for 1A, 1B, 2A and 2B, from unequal clean tokens.
TOKENS = torch.tensor([[[[1, 1], [1, 1], [1, 2]], [[-2, 5], [1, 5], [1, 5.5]]]])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (9 - 1 + 0.2) + (9.25 - 0.25 + 0.2)),
        ({"MARGIN": 1}, 9 + 10),
        ({"DISTANCE": "plain"}, (3 - 1 + 0.2) + (9.25**0.5 - 0.5 + 0.2)),
        ({"CONSTRAINTS": 2}, 9.25 - 1 + 0.2),
        ({"LOSS": "triplet", "MARGIN": 8.5}, (1 - 9 + 8.5) + 0),
    ],
)
def test_the_loss_on_a_case_worked_by_hand(build, settings, expected):
    model = build("AAPL", **{f"TRAINER.AAPL.{key}": value for key, value in settings.items()}).model
    assert model.adtriplet(TOKENS).item() == pytest.approx(expected)
    assert model.adtriplet(TOKENS.repeat(3, 1, 1, 1)).item() == pytest.approx(expected)


def test_adtriplet_trains_only_the_meta_net_and_both_weights_count(build):
    model = build("ATPAAPL", **{"TRAINER.AAPL.ALPHA": 3, "TRAINER.AAPL.BETA": 5}).model
    torch.manual_seed(0)
    model.meta_net.linear1.bias.data.fill_(1)
    batch = {"images": torch.randn(4, 2, 3, 32), "labels": torch.tensor([0, 1, 2, 0])}
    losses = model.losses(batch)
    assert losses["loss"].item() == pytest.approx(3 * losses["adtriplet"].item() + 5 * losses["ce"].item())
    clean = model.scorer(model.classes)(batch["images"][:, 0, 0])
    assert losses["ce"].item() == pytest.approx(torch.nn.functional.cross_entropy(clean, batch["labels"]).item())
    losses["adtriplet"].backward()
    assert all(p.grad is None for p in model.prompt.parameters()) and model.meta_net.linear1.weight.grad.any()


def test_pairs_and_weighted_sampling(build):
    trainer = build("AAPL", **{"TRAINER.AAPL.AUGMENTATIONS": "[blur, hflip, sobel]"})
    feed, kinds = trainer.feeds["train"], trainer.model.kinds
    views = type(first := feed.images.epoch(Crop(), 1, 0)).join([feed.images.epoch(Crop(), 1, e) for e in range(500)])
    partners = trainer.partners(views)
    assert (feed.labels[partners.index] != feed.labels[views.index]).all()
    assert np.bincount(partners.index) == pytest.approx([500] * 12, rel=0.2)
    trainer.carried["silhouettes"] = torch.tensor([0.0, 0.1, 0.2])
    a, b = trainer.augmentation_pairs(views).T
    assert (a != b).all() and set(b) == set(kinds)
    assert [(a == kind).mean() for kind in kinds] == pytest.approx(
        torch.tensor([0.0, -1, -2]).softmax(0).tolist(), abs=0.02
    )

    del trainer.carried["silhouettes"]
    trainer.model.kinds = np.array([NAMES.index("hflip"), NAMES.index("vflip")])
    images, flips = trainer.inputs(first)["images"], trainer.augmentation_pairs(first)
    for image, part in enumerate([first, trainer.partners(first)]):
        expected = [
            trainer.model.frozen.by_batch(part),
            *(trainer.model.frozen.by_batch(augmented(part, k, part.keys)) for k in flips.T),
        ]
        torch.testing.assert_close(images[:, image], torch.stack(expected, 1), atol=0.05, rtol=0)


def test_sampling_weights_never_come_from_test_images(train, data, tmp_path):
    shutil.copytree(data / "imagenet", tmp_path / "imagenet")
    for file in tmp_path.glob("imagenet/images/val/*/*"):
        file.write_bytes(b"")
    settings = {"DATASET.NAME": "ImageNet", "DATASET.ROOT": tmp_path, "TEST.NO_TEST": True}
    train("AAPL", **settings, **{"TRAINER.AAPL.WEIGHTED_SAMPLING": True})
    assert Checkpoint.read(tmp_path / "run/checkpoints/last.safetensors").training["carried/silhouettes"].shape == (14,)


def test_one_class_is_refused(train, tmp_path):
    write_classes(tmp_path / "photos", ["only"], 5)
    train("AAPL", **{"DATASET.NAME": "ImageFolder", "DATASET.ROOT": tmp_path / "photos"}, fails="two classes")


def test_profile(cli, train, data, mini, tmp_path):
    cli(
        "sweep",
        "--trainers",
        "CoCoOp",
        "AAPL",
        "--datasets",
        "dtd",
        "--seeds",
        1,
        "--root",
        data,
        "--backbone",
        mini,
        "-o",
        tmp_path,
        "OPTIM.MAX_EPOCH",
        1,
    )
    runs = sorted(tmp_path.glob("base2new/train_base/*/*/*/seed1"))
    assert "overall" in cli("profile", *runs, "-o", tmp_path / "both", "--color-by", "class")
    scores, deltas = (
        json.loads((tmp_path / "both/profile.json").read_text())["runs"],
        profile_run(runs[0]).profile.deltas,
    )
    assert [run["run"] for run in scores] == ["AAPL", "CoCoOp"] and list(scores[0]["by_augmentation"]) == NAMES
    assert scores[0]["silhouette"] == pytest.approx(
        silhouette_score(deltas.reshape(14 * 6, -1), np.arange(14).repeat(6)), abs=1e-6
    )
    assert (tmp_path / "both/tsne-class.png").stat().st_size
    cli("profile", tmp_path)
    assert (
        json.loads((tmp_path / "profile/silhouette-gain.json").read_text())[0]["silhouette"] == scores[0]["silhouette"]
    )
    train("CoOp")
    cli("profile", tmp_path / "run", fails="has no meta tokens")


def test_profile_of_a_meta_net_that_ignores_the_image(cli, build, tmp_path):
    trainer = build("CoCoOp")
    trainer.model.meta_net.linear1.bias.data.fill_(-100)
    trainer.train()
    assert not profile_run(tmp_path / "run").profile.deltas.any()
    cli("profile", tmp_path / "run", "--color-by", "class")
    assert json.loads((tmp_path / "run/profile/profile.json").read_text())["runs"][0]["silhouette"] == 0
    assert (tmp_path / "run/profile/tsne-class.png").stat().st_size


def test_profile_finds_a_runs_own_images_whatever_data_says(train, data, tmp_path, monkeypatch):
    write_classes(tmp_path / "photos", ["a", "b"], 5)
    rows = [f"{folder}/{i}.jpg,{name},x{i % 2}" for folder, name in [("a", "cat"), ("b", "dog")] for i in range(5)]
    (table := tmp_path / "photos/labels.csv").write_text("\n".join(["path,animal,label", *rows]))
    own = {"DATASET.NAME": "ImageFolder", "DATASET.ROOT": table, "DATASET.LABEL_COLUMN": "animal"}
    train("CoCoOp", **own, **{"DATASET.SUBSAMPLE_CLASSES": "all"})
    monkeypatch.setenv("DATA", str(data))
    assert set(profile_run(tmp_path / "run", augmentations=["blur", "sobel"]).classes) == {"cat", "dog"}
