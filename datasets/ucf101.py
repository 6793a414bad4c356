"""The middle frames of UCF101's videos (Soomro et al., 2012)."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import bundle, drive


class UCF101(SplitFileDataset):
    id = "ucf101"
    folder = "ucf101"
    images = "UCF-101-midframes"
    sizes = (101, 7639, 1898, 3783)
    mirrors = [
        bundle("ucf101", "2fe1bd40e64408d02ff173badf744da557033ae6c75dd4ea51519366551f3ae6"),
        drive("10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O", "UCF-101-midframes.zip"),
    ]
    split_drive_id = "1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y"
    split_sha256 = "d78cb834f7c5792ceaff2c5ee2d7c76a9e4086e48a3a6b01232989d29cbefdd8"
