"""ImageNet-Sketch (Wang et al., 2019): drawings of all of ImageNet's classes."""

from dataclasses import replace

from atprompt.data.download import Mirror, bundle, drive
from atprompt.data.wordnet import WordNetDataset


class ImageNetSketch(WordNetDataset):
    id = "imagenet_sketch"
    folder = "imagenet-sketch"
    other_images = "sketch"
    sizes = (1000, 0, 0, 50889)
    mirrors = [
        Mirror(
            "https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip",
            "sha256:4d3ce6b82a7c48aabf14aeac105eb533e75707f152cc858f55bfc022031a72ed",
            calls_it="sketch",
        ),
        bundle("imagenet-sketch", revision="main", calls_it="sketch"),
        replace(drive("1Mj0i5HBthqH1p_yeXzsg22gZduvgoNeA", "ImageNet-Sketch.zip"), calls_it="sketch"),
    ]
