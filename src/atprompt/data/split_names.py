"""How people name the splits of their data, in folders, files and cells alike."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

TRAIN, VAL, TEST = "train", "val", "test"
UNLABELLED = "unlabelled"
NO_LABEL_NAMES = ("unlabeled", "unlabelled")  # of a folder or a column beside those of the classes
WORDS = {
    TRAIN: ["train", "training", "trainval", "trn"],
    VAL: ["val", "valid", "validation", "validate", "dev", "eval", "evaluation"],
    TEST: ["test", "testing", "holdout"],
    UNLABELLED: ["pred", "predict", "prediction", *NO_LABEL_NAMES],
}
SPLIT_OF_WORD = {word + ending: split for split, words in WORDS.items() for word in words for ending in ("", "set")}
FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "labels", "dir", "folder"}


class SplitName(NamedTuple):
    """`seg_train` is the split "train" with the rest "seg". So is `bullet train`: only its siblings can tell."""

    split: str
    rest: str


@lru_cache(maxsize=4096)
def parse_split(name: str) -> SplitName | None:
    """The split that a name such as `train`, `Test Set` or `seg_val2017` mentions, if it mentions just one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    words = re.findall(r"[^\W\d_]+", spaced.lower())
    splits = {SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD}
    if len(splits) != 1:
        return None
    rest = [word for word in words if word not in SPLIT_OF_WORD and word not in FILLERS]
    return SplitName(splits.pop(), " ".join(rest))


def split_in(name: str) -> str | None:
    parsed = parse_split(name)
    return parsed.split if parsed else None


def sibling_splits(names: list[str]) -> dict[str, str]:
    """The split of each of `names` that belongs to a family of two splits or more, such as seg_train and seg_test."""
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if parsed := parse_split(name):
            families.setdefault(parsed.rest, {})[name] = parsed.split
    whole = [family for family in families.values() if len(set(family.values())) > 1]
    return {name: split for family in whole for name, split in family.items()}
