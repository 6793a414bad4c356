"""ImageNet-Sketch (Wang et al., 2019): drawings of all of ImageNet's classes."""

from dataclasses import replace

from atprompt.data.download import drive
from atprompt.data.wordnet import WordNetDataset


class ImageNetSketch(WordNetDataset):
    id = "imagenet_sketch"
    folder = "imagenet-sketch"
    other_images = "sketch"
    sizes = (1000, 0, 0, 50889)
    mirrors = [replace(drive("1Mj0i5HBthqH1p_yeXzsg22gZduvgoNeA", "ImageNet-Sketch.zip"), calls_it="sketch")]
