"""Say which weights are about to be downloaded."""

import sys
from collections.abc import Sequence

from atprompt.backbones import weights

SIZES = {"SigLIP2-B/16": "1.5 GB", "DINOv2-S": "88 MB", "ViT-B/16": "600 MB", "ViT-B/32": "600 MB"}


def announce(backbones: Sequence[str]) -> None:
    """On standard error, where the download's progress shows too. Nothing is said of weights that are here."""
    for name in backbones:
        for repository in weights.to_download([name]):
            size = f", about {SIZES[name]}," if name in SIZES else ""
            print(f"Downloading {name}{size} from Hugging Face ({repository}). It is kept.", file=sys.stderr)
