"""The Describable Textures Dataset (Cimpoi et al., 2014)."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import VGG, Mirror, bundle


class DescribableTextures(SplitFileDataset):
    id = "dtd"
    folder = "dtd"
    images = "images"
    sizes = (47, 2820, 1128, 1692)
    mirrors = [Mirror(f"{VGG}/dtd/download/dtd-r1.0.1.tar.gz", "md5:fff73e5086ae6bdbea199a49dfb8a4c1"), bundle("dtd")]
    split_drive_id = "1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x"
    split_sha256 = "f26ebeccd2b58e68d70f07a0dc39fe49bf7b69024bac34396b954dfd87969c38"
