"""Look inside a run: its prompt, the words nearest to its soft tokens, and the classes that it helped and harmed."""

from pathlib import Path
from typing import Any

import torch

from atprompt.config.shared import BACKBONE
from atprompt.console import silenced
from atprompt.engine import models
from atprompt.engine.configure import merge
from atprompt.engine.evaluation import evaluate
from atprompt.engine.method import Method
from atprompt.engine.results import count_by_class
from atprompt.engine.trainer import trainer_class
from atprompt.errors import UserError, require
from atprompt.experiments.places import ROOT
from atprompt.experiments.protocols import STAGES
from atprompt.files import read_json
from atprompt.formats import Sheet
from atprompt.prompts.layout import Soft
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder

SHOWN_CLASSES = 5  # of those that gained most, and of those that lost most
Counts = dict[str, list[Any]]  # as `count_by_class` gives them


def inspect_run(path: Path, words: int = 5, root: str = "", backbone: str = "") -> list[Sheet]:
    """The prompt of the model at `path`, and then the classes of each of its tests.

    Args:
        path: A run's folder, a model, or a release's checkpoint. Either half of a base-to-novel pair shows both.
        words: How many to show for each soft token.
        root, backbone: Where the data and the weights are, if they have moved since the run.
    """
    training, *others = _pair(path)
    moved = {key: value for key, value in {ROOT: root, BACKBONE: backbone}.items() if value}
    tests = [run for run in (training, *others) if run.settings() and run.results.is_file()]
    sheets, checkpoint = [], None
    if tests and not training.model.is_file():  # a test of a model that lies elsewhere, or of none
        results = read_json(tests[0].results)
        sheets.append(Sheet(f"Prompt of {results['trainer']}: {results['prompt']}", [], []))
    else:
        weights = {BACKBONE: backbone} if backbone else {}
        checkpoint = models.open_checkpoint(training.path, known=weights)
        sheets.append(prompt_sheet(models.restore_alone(checkpoint, torch.device("cpu"), "fp32", weights), words))
    scored = [run for run in tests if "accuracy" in read_json(run.results)]
    return sheets + [_class_sheet(run, checkpoint, moved) for run in scored]


def _pair(path: Path) -> list[RunFolder]:
    """The base-to-novel training run and the test of its model, if `path` is one of them; else `path` alone."""
    parts = path.absolute().parts
    if "/".join(parts[-6:-4]) not in STAGES["base2new"]:
        return [RunFolder(path)]
    training, test = (RunFolder(Path(*parts[:-6], stage, *parts[-4:])) for stage in STAGES["base2new"])
    is_pair = training.model.is_file() and test.tested_model() == Checkpoint.stored_digest(training.model)
    return [training, test] if is_pair else [RunFolder(path)]


@torch.no_grad()
def prompt_sheet(model: Method, words: int) -> Sheet:
    """Each soft token that enters the text tower, in the prompt's order, with the nearest vocabulary entries."""
    title = f"Prompt of {model.cfg.TRAINER.NAME}: {model.describe_prompt()}"
    prompt: Any = getattr(model, "prompt", None)
    blocks = getattr(prompt, "blocks", {})
    tokens = [segment for segment in model.layout if isinstance(segment, Soft) and segment.block in blocks]
    if not tokens:
        return Sheet(title, [], [], ["It has no soft tokens of its own among its words."])
    notes = ["With Euclidean distances between embeddings. A learned token need not mean what its neighbours do."]
    if any(block.ndim == 3 for block in blocks.values()):
        notes.append(f"Each class has its own context. This is that of {model.classes[0]}.")
    vectors = torch.stack([blocks[token.block].flatten(0, -2)[token.index] for token in tokens])
    distances, nearest = model.clip.text.nearest_tokens(prompt.as_embeddings(vectors), words)
    rows = []
    for token, entries, gaps in zip(tokens, nearest.tolist(), distances.tolist()):
        found = [f"{model.clip.tokenizer.decode([entry]).strip()} ({gap:.2f})" for entry, gap in zip(entries, gaps)]
        rows.append([f"{token.block} {token.index + 1}", "  ".join(found)])
    return Sheet(title, ["Soft token", "Nearest words"], rows, notes)


def _class_sheet(run: RunFolder, checkpoint: Checkpoint | None, moved: dict[str, str]) -> Sheet:
    results = read_json(run.results)
    title = f"{results.get('dataset_title') or results['dataset']}, {results['classes']} classes"
    title += f": {results['accuracy']:.2f}%"
    try:
        counts = _counts(run, results, checkpoint, moved)
    except UserError as error:
        return Sheet(title, [], [], [f"No comparison with zero-shot, which needs the run's data (--root). {error}"])
    columns = zip(counts["names"], counts["total"], counts["correct"], counts["zero_shot"])
    tested = [(name, total, 100 * right / total, 100 * plain / total) for name, total, right, plain in columns if total]
    tested.sort(key=lambda row: row[3] - row[2])
    is_cut = len(tested) > 2 * SHOWN_CLASSES
    shown = tested[:SHOWN_CLASSES] + tested[-SHOWN_CLASSES:] if is_cut else tested
    rows = [
        [name, f"{total:,}", f"{plain:.1f}", f"{ours:.1f}", f"{ours - plain:+.1f}"]
        for name, total, ours, plain in shown
    ]
    title += f", against {100 * sum(counts['zero_shot']) / sum(counts['total']):.2f}% zero-shot"
    notes = [f"Of {len(tested):,} classes, those that gained most and those that lost most."] if is_cut else []
    return Sheet(title, ["Class", "Images", "Zero-shot", "This model", "Gain"], rows, notes)


def _counts(run: RunFolder, results: dict[str, Any], checkpoint: Checkpoint | None, moved: dict[str, str]) -> Counts:
    """The run's own counts by class and the zero-shot ones. What it did not record is measured now."""
    recorded = results.get("by_class")
    if recorded and "zero_shot" in recorded:
        return recorded
    settings = run.settings() | moved
    if not recorded:
        require(checkpoint, "This test recorded no classes, and its model is not beside it.")
        return _measure(settings, checkpoint)
    shared = {key: value for key, value in settings.items() if key.startswith(("DATASET.", "SEED", BACKBONE))}
    plain = _measure(shared | {"TRAINER.NAME": "ZeroshotCLIP", "TEST.SPLIT": results["split"]}, None)
    require(plain["total"] == recorded["total"], "Its test images are no longer those that the run counted.")
    return recorded | {"zero_shot": plain["correct"]}


def _measure(settings: dict[str, Any], checkpoint: Checkpoint | None) -> Counts:
    """Test a model, or the zero-shot backbone, and write nothing."""
    cfg = merge([settings])
    with silenced(bars=True):
        trainer = trainer_class(cfg.TRAINER.NAME)(models.adopt(cfg, checkpoint) if checkpoint else cfg)
        if checkpoint:
            trainer.use(checkpoint)
        require(trainer.clip.has_text, f"{trainer.clip.name} has no text tower.")
        verdicts = evaluate(trainer.model, trainer.feeds[trainer.test_split], trainer.data.classes, zero_shot=True)
    return count_by_class(verdicts, trainer.data.classes)
