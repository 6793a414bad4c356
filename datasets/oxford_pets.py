"""Oxford-IIIT Pets (Parkhi et al., 2012)."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import VGG, Mirror, bundle


class OxfordPets(SplitFileDataset):
    id = "oxford_pets"
    folder = "oxford_pets"
    images = "images"
    sizes = (37, 2944, 736, 3669)
    mirrors = [Mirror(f"{VGG}/pets/data/images.tar.gz", "md5:5c4f3ee8e5d25df40f4fd59a7f44e54c"), bundle("oxford_pets")]
    split_drive_id = "1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs"
    split_sha256 = "d7f3ffe65b3919f95132e51422894ae18686b83c331fd8c0adcdc3dc2de6301e"
