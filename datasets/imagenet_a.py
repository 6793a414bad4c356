"""ImageNet-A (Hendrycks et al., 2021): hard natural images of 200 of ImageNet's classes."""

from atprompt.data.download import Mirror, bundle
from atprompt.data.wordnet import WordNetDataset


class ImageNetA(WordNetDataset):
    id = "imagenet_a"
    folder = "imagenet-adversarial"
    images = "imagenet-a"
    sizes = (200, 0, 0, 7500)
    mirrors = [
        Mirror("https://people.eecs.berkeley.edu/~hendrycks/imagenet-a.tar"),
        bundle("imagenet-adversarial", revision="main"),
    ]
