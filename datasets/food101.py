"""Food-101 (Bossard et al., 2014)."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import Mirror, bundle


class Food101(SplitFileDataset):
    id = "food101"
    folder = "food-101"
    images = "images"
    sizes = (101, 50500, 20200, 30300)
    mirrors = [
        Mirror("http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "md5:85eeb15f3717b99a5da872d97d918f87"),
        bundle("food101"),
    ]
    split_drive_id = "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"
