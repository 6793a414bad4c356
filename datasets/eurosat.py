"""EuroSAT (Helber et al., 2019), in RGB."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import Mirror, bundle


class EuroSAT(SplitFileDataset):
    id = "eurosat"
    folder = "eurosat"
    images = "2750"
    sizes = (10, 13500, 5400, 8100)
    mirrors = [
        Mirror(
            "https://huggingface.co/datasets/torchgeo/eurosat/resolve/"
            "c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
            "md5:c8fa014336c82ac7804f0398fcb19387",
        ),
        Mirror("https://zenodo.org/records/7711810/files/EuroSAT_RGB.zip", calls_it="EuroSAT_RGB"),
        bundle("eurosat"),
    ]
    split_drive_id = "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o"
    split_sha256 = "541503a77d0b26b735d85ec7a3e672804fe0aa466c2e5f07da772cc6c0af8ad2"
