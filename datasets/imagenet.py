"""ImageNet-1k (Deng et al., 2009). Its validation images are the test set, so it has no validation split here."""

import random
from pathlib import Path

from atprompt.console import progress
from atprompt.data.download import Part, extract, verify
from atprompt.data.items import Item, Splits, sample, visible
from atprompt.data.wordnet import WordNetDataset, listing
from atprompt.errors import require

TRAIN, VAL, DEVKIT = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz"
MD5 = {
    TRAIN: "1d675b47d978889d74fa0da5fadfb00e",
    VAL: "29b22e2961454d5413ddabcf34fc5622",
    DEVKIT: "fa75699e90414af021442c21a62c3abf",
}


def unpack(archives: Path, name: str, folder: Path) -> None:
    require(
        (archives / name).is_file(),
        f"ImageNet needs an account. Get {', '.join(MD5)} from https://image-net.org, put them in {archives} "
        "(or name their folder with --archives), and run this command again.",
    )
    verify(archives / name, f"md5:{MD5[name]}")
    extract(archives / name, folder)


def arrange_train(staging: Path, archives: Path) -> None:
    """The archive holds one archive per class."""
    unpack(archives, TRAIN, train := staging / "images/train")
    classes = list(train.glob("*.tar"))
    with progress("Unpacking", len(classes), unit="class") as bar:
        for archive in classes:
            extract(archive, archive.with_suffix(""))
            archive.unlink()
            bar.update()


def arrange_val(staging: Path, archives: Path) -> None:
    """The archive is flat; the devkit gives each image's class, in the order of their names."""
    from scipy.io import loadmat

    unpack(archives, DEVKIT, staging)
    unpack(archives, VAL, val := staging / "images/val")
    devkit = staging / "ILSVRC2012_devkit_t12/data"
    wnids = {int(synset[0]): str(synset[1]) for synset in loadmat(devkit / "meta.mat", squeeze_me=True)["synsets"]}
    truth = (devkit / "ILSVRC2012_validation_ground_truth.txt").read_text().split()
    for file, synset in zip(visible(val), truth, strict=True):
        (folder := val / wnids[int(synset)]).mkdir(exist_ok=True)
        (val / file).rename(folder / file)


class ImageNet(WordNetDataset):
    id = "imagenet"
    folder = "imagenet"
    sizes = (1000, 1281167, 0, 50000)
    trainable = True

    @classmethod
    def parts(cls) -> list[Part]:
        return [
            Part(["images/val"], make=arrange_val),
            Part(["images/train"], make=arrange_train),
            *super().parts()[1:],
        ]

    @classmethod
    def split_folders(cls, home: Path) -> dict[str, Path]:
        return {"train": home / "images/train", "test": home / "images/val"}

    @classmethod
    def read(cls, home: Path) -> Splits:
        files = listing(home / "images/train")
        return Splits(cls.items(home, home / "images/train", files), [], cls.test_items(home, files))

    @classmethod
    def draw(cls, home: Path, shots: int, seed: int) -> Splits:
        """Drawn from sorted names, so the same on every file system, and without making 1.28 million items."""
        files = listing(home / "images/train")
        if saved := cls.saved_draw(home, shots, seed):
            return Splits(saved["train"], [], cls.test_items(home, files))
        rng = random.Random(seed if seed >= 0 else None)
        drawn = {wnid: sample(names, shots, rng) for wnid, names in files.items()}
        return Splits(cls.items(home, home / "images/train", drawn), [], cls.test_items(home, files))

    @classmethod
    def test_items(cls, home: Path, train: dict[str, list[str]]) -> list[Item]:
        files = listing(home / "images/val")
        require(
            files.keys() == train.keys(),
            f"{home}/images/val must have the same class folders as train ({len(files)} against {len(train)}). "
            "Restore them, or move val away and run: atprompt data download imagenet",
        )
        return cls.items(home, home / "images/val", files)
