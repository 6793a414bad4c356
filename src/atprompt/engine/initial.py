"""MODEL.INIT_WEIGHTS: start training from a saved model, which may have been trained on other data."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from atprompt.config import layers
from atprompt.config.shared import ANCHORING, BACKBONE, INIT_WEIGHTS
from atprompt.config.tree import get, put
from atprompt.console import say
from atprompt.engine.configure import chosen
from atprompt.engine.data import Data
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.method import Method
from atprompt.engine.opening import open_checkpoint
from atprompt.errors import require
from atprompt.prompts.layout import describe, from_json
from atprompt.prompts.names import find_classes
from atprompt.runs.checkpoint import Checkpoint

PLACEMENT = "TRAINER.ATPROMPT.PLACEMENT"


def open_initial(cfg: CfgNode) -> Checkpoint | None:
    """The model that the run starts from, if it has one."""
    path = get(cfg, INIT_WEIGHTS)
    if not path or INIT_WEIGHTS.startswith(TRAINERS[cfg.TRAINER.NAME].unread_keys()):
        return None
    return open_checkpoint(Path(path).expanduser(), known=chosen(cfg))


def take_initial_settings(cfg: CfgNode) -> None:
    """Give the initial model's backbone and method keys to those of an unfrozen config that nobody chose."""
    initial = open_initial(cfg)
    if not initial:
        return
    put(cfg, INIT_WEIGHTS, str(Path(get(cfg, INIT_WEIGHTS)).expanduser().resolve()))
    output = Path(cfg.OUTPUT_DIR).resolve()
    require(
        Path(initial.source).resolve().parent not in (output, output / "checkpoints"),
        f"{INIT_WEIGHTS} is this run's own model, which it would replace. Choose another output folder.",
    )
    trainer = TRAINERS[cfg.TRAINER.NAME]
    theirs, ours = TRAINERS[initial.trainer].method.prompt_keys(), trainer.method.prompt_keys()
    renamed = {theirs[short]: ours[short] for short in ours}  # another method keeps them in another group
    settings = {renamed.get(key, key): value for key, value in initial.settings.items()}
    takes = {BACKBONE} | {key for key, option in trainer.own_options().items() if not option.of_schedule}
    choices = chosen(cfg)
    if settings.get(PLACEMENT) == "release" and any(key in choices for key in ANCHORING):
        takes.discard(PLACEMENT)  # the faults of ATPrompt's code belong to its own prompt, not to a changed one
    for key, value in settings.items():
        if key in takes and key not in choices:
            layers.assign(cfg, key, value, layers.MODEL)


def start_from(initial: Checkpoint, model: Method, build: Callable[[Sequence[str]], Method]) -> None:
    """Copy the initial model's tensors into `model`, and say which keep their fresh start.

    Args:
        build: Makes a model like `model` for other class names.
    """
    require(
        initial.fingerprint == model.clip.fingerprint,
        f"{initial.source} was trained on other weights than those of {model.clip.name}. Give its backbone.",
    )
    own = model.state_dict()
    same_classes = find_classes(model.classes, initial.classes) == list(range(len(initial.classes)))
    of_classes = set() if same_classes else _depending_on_classes(model, build)
    taken = {name: tensor for name, tensor in initial.tensors.items() if name not in of_classes}
    require(taken, f"{initial.source} has no trained tensor that serves these classes. Remove {INIT_WEIGHTS}.")
    for name, tensor in taken.items():
        wanted = tuple(own[name].shape) if name in own else "absent"
        require(
            wanted == tuple(tensor.shape),
            f"{initial.source} does not fit this model: {name} is {tuple(tensor.shape)} there and {wanted} here. "
            f"Use --trainer {initial.trainer}, and leave the prompt's sizes to the saved model.",
        )
    model.load_state_dict(taken, strict=False)

    say(f"Starting from {initial.source} (epoch {initial.epoch})")
    if of_classes:
        say(f"These depend on the classes, and start afresh: {', '.join(sorted(of_classes))}")
    lacking = own.keys() - taken.keys() - of_classes
    if lacking:
        say(f"It lacks these, which start afresh: {', '.join(sorted(lacking))}")
    prompt = describe(from_json(initial.layout), model.clip.tokenizer)
    if prompt != model.describe_prompt():
        say(f"Its prompt was: {prompt}")


def _depending_on_classes(model: Method, build: Callable[[Sequence[str]], Method]) -> set[str]:
    """The tensors whose shape follows the number of classes, and any scalar buffers, which may flag their state."""
    count = 3 if len(model.classes) == 2 else 2
    other = build((model.classes * count)[:count]).state_dict()
    own = model.state_dict()
    sized = {name for name in own if name not in other or other[name].shape != own[name].shape}
    flags = {name for name, buffer in model.named_buffers() if name in own and buffer.ndim == 0}
    return sized | flags if sized else set()


def notes_on(initial: Checkpoint | None, data: Data) -> dict[str, Any]:
    """For `results.json`: whether a base-to-novel run starts from a model that has seen its novel classes."""
    if not initial or data.cfg.DATASET.SUBSAMPLE_CLASSES != "base":
        return {}
    novel = getattr(data.dataset, "all_classes", [])[len(data.classes) :]
    seen = sum(index is not None for index in find_classes(novel, initial.classes))
    note = f"the initial model was trained on {seen:,} of the {len(novel):,} novel classes of {data.cfg.DATASET.NAME}"
    return {"initial model": note} if seen else {}
