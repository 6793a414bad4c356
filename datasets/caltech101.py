"""Caltech-101 (Fei-Fei et al., 2004), without the background and easy-faces classes."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import Mirror, bundle


class Caltech101(SplitFileDataset):
    id = "caltech101"
    folder = "caltech-101"
    images = "101_ObjectCategories"
    sizes = (100, 4128, 1649, 2465)
    mirrors = [
        Mirror(
            "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
            "md5:3138e1922a9193bfa496528edbbc45d0",
            inner="101_ObjectCategories.tar.gz",
        ),
        bundle("caltech-101"),
    ]
    split_drive_id = "1hyarUivQE36mY6jSomru6Fjd-JzwcCzN"
    split_sha256 = "52ce83205ff8ff8a1a18119aad6376120ae35c36e783a984bc560cbf10e73fa5"
