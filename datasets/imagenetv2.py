"""ImageNetV2 (Recht et al., 2019), the matched-frequency set. Its folders are named by label."""

from pathlib import Path

from atprompt.data.download import Mirror, bundle
from atprompt.data.items import Item, Splits
from atprompt.data.wordnet import WordNetDataset, listing, read_names

ARCHIVE = "imagenetv2-matched-frequency.tar.gz"


class ImageNetV2(WordNetDataset):
    id = "imagenetv2"
    folder = "imagenetv2"
    images = "imagenetv2-matched-frequency-format-val"
    sizes = (1000, 0, 0, 10000)
    mirrors = [
        Mirror(f"https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/{ARCHIVE}"),
        bundle("imagenetv2", revision="main", calls_it="imagenetv2"),
    ]

    @classmethod
    def image_folder(cls, home: Path) -> Path:
        """ATPrompt's users keep the numbered folders directly in `home`."""
        return home if (home / "0").is_dir() else home / cls.images

    @classmethod
    def read(cls, home: Path) -> Splits:
        folder = cls.image_folder(home)
        files = listing(folder)
        items = [
            Item(f"{folder}/{label}/{file}", label, name)
            for label, name in enumerate(read_names(home).values())
            for file in files.get(str(label), [])
        ]
        return Splits(items, [], items)
