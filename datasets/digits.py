"""scikit-learn's handwritten digits (Alpaydin and Kaynak): a small dataset that needs no download."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from atprompt.data.dataset import Dataset
from atprompt.data.download import Part
from atprompt.data.items import Item, Splits, by_label
from atprompt.files import cache_folder, write

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEST, VAL = 40, 20  # the last images of each class, and those before them


class Digits(Dataset):
    id = "digits"
    folder = "digits"

    @classmethod
    def parts(cls) -> list[Part]:
        return []

    @classmethod
    def locate(cls, root: str) -> Path:
        return cache_folder() / cls.folder

    @classmethod
    def read(cls, home: Path) -> Splits:
        from sklearn.datasets import load_digits

        digits, items = load_digits(), []
        for index, (values, label) in enumerate(zip(digits.images, digits.target.tolist())):
            if not (path := home / f"{index:04}.png").is_file() or not path.stat().st_size:
                Image.fromarray(np.round(values * 255 / 16).astype(np.uint8)).save(png := io.BytesIO(), "PNG")
                write(path, png.getvalue(), durable=False)
            items.append(Item(str(path), label, NAMES[label]))
        cuts = [slice(-TEST - VAL), slice(-TEST - VAL, -TEST), slice(-TEST, None)]
        return Splits(*([item for group in by_label(items).values() for item in group[cut]] for cut in cuts))
