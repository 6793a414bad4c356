"""Oxford Flowers-102 (Nilsback and Zisserman, 2008)."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import VGG, Mirror, bundle


class OxfordFlowers(SplitFileDataset):
    id = "oxford_flowers"
    folder = "oxford_flowers"
    images = "jpg"
    sizes = (102, 4093, 1633, 2463)
    mirrors = [
        Mirror(f"{VGG}/flowers/102/102flowers.tgz", "md5:52808999861908f626f3c1f4e79d11fa"),
        bundle("oxford_flowers"),
    ]
    split_drive_id = "1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT"
    split_sha256 = "2f50c42fc1a17ca13c271cb4269b1347bdb43d2be672e34f74a4e4cbfbcca794"
