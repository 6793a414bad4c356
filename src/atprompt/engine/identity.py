"""Work out a run's identity from its config, code, weights and data."""

from collections.abc import Sequence

import xxhash
from yacs.config import CfgNode

from atprompt.engine.configure import relevant
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.feed import Feed
from atprompt.engine.initial import open_initial
from atprompt.engine.resolve import idle_keys
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.identity import OWN_MODEL, Identity
from atprompt.runs.source import source_digest


def planned_identity(cfg: CfgNode, loaded: Checkpoint | None = None) -> Identity:
    """The part that needs no weights and no images. `cfg` is resolved, and `loaded` is the model to test, if any."""
    trainer = TRAINERS[cfg.TRAINER.NAME]
    inputs = {"model": loaded.digest() if loaded else OWN_MODEL, "source code": source_digest(trainer, trainer.method)}
    initial = open_initial(cfg)
    inputs |= {"initial model": initial.digest()} if initial else {}
    return Identity(relevant(cfg), inputs, idle=idle_keys(cfg), former=trainer.former_settings())


def data_digest(classes: Sequence[str], feed: Feed | None) -> str:
    """Of the class names, and of the content and labels of the feed's images."""
    return xxhash.xxh3_64_hexdigest(repr(classes).encode() + (feed.contents() if feed else b""))


def test_fingerprints(feed: Feed | None) -> dict[str, str]:
    """As results.json has them. The listing comes first, since it names missing files."""
    if feed is None:
        return {"test_data": ""}
    return {"test_data": feed.listing_digest, "test_images": xxhash.xxh3_64_hexdigest(feed.contents())}
