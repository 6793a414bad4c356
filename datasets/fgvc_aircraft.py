"""FGVC-Aircraft (Maji et al., 2013), by variant."""

from pathlib import Path

from atprompt.data.dataset import Dataset
from atprompt.data.download import VGG, Mirror, Part, bundle
from atprompt.data.items import Item, Splits
from atprompt.errors import require
from atprompt.files import read_text

LISTS = [f"images_variant_{split}.txt" for split in Splits._fields]


def lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


class FGVCAircraft(Dataset):
    id = "fgvc_aircraft"
    folder = "fgvc_aircraft"
    sizes = (100, 3334, 3333, 3333)
    mirrors = [Mirror(f"{VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"), bundle("fgvc_aircraft")]

    @classmethod
    def image_part(cls) -> Part:
        return Part([cls.images, "variants.txt", *LISTS], cls.mirrors)

    @classmethod
    def read(cls, home: Path) -> Splits:
        labels = {name: label for label, name in enumerate(lines(home / "variants.txt"))}

        def item(line: str, file: str) -> Item:
            image, _, name = line.partition(" ")
            require(name in labels, f"{home / file} has the line {line!r}, whose variant is not in variants.txt.")
            return Item(f"{home}/images/{image}.jpg", labels[name], name)

        return Splits(*([item(line, file) for line in lines(home / file)] for file in LISTS))

    @classmethod
    def doubts(cls, home: Path) -> dict[str, str]:
        published = cls.sizes and tuple(len(lines(home / file)) for file in ["variants.txt", *LISTS]) == cls.sizes
        return {} if published else {"split": "the variant lists are not the published split"}
