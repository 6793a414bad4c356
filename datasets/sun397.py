"""SUN397 (Xiao et al., 2010). Its makers' links are dead."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import bundle


class SUN397(SplitFileDataset):
    id = "sun397"
    folder = "sun397"
    images = "SUN397"
    sizes = (397, 15880, 3970, 19850)
    mirrors = [bundle("sun397", "ce6dee6685c9f1d592c8297e193dde885aa9c50d008fd998a38ccc57a3dda722")]
    split_drive_id = "1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq"
