"""Stanford Cars (Krause et al., 2013). Its makers' links are dead."""

from atprompt.data.dataset import SplitFileDataset
from atprompt.data.download import Part, bundle


class StanfordCars(SplitFileDataset):
    id = "stanford_cars"
    folder = "stanford_cars"
    images = ""
    sizes = (196, 6509, 1635, 8041)
    mirrors = [bundle("stanford_cars", "50812812f33534ef2906b992762f96e8a5bb57b0eedc53800e91b7ed599abf8e")]
    split_drive_id = "1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT"
    split_sha256 = "40acee7aa65c8e4727a32d90e884b7c3f8960b523422317e163f7af65432959d"

    @classmethod
    def image_part(cls) -> Part:
        return Part(["cars_train", "cars_test"], cls.mirrors)
