"""Accuracy with base and novel classes in one label set, for finished base-to-novel runs.

    python benchmarks/mixed.py output/base2new/train_base/eurosat/shots_16/*/seed*

Each half's test features come from the store, where the runs' own tests left them.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean, pstdev

import torch

import atprompt
from atprompt.console import silenced
from atprompt.engine.configure import merge
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.feed import features
from atprompt.runs.folder import RunFolder

scores = defaultdict(list)
for run in map(Path, sys.argv[1:]):
    model, settings, names, images, labels = atprompt.load(run).model, RunFolder(run).settings(), [], [], []
    for half in ("base", "new"):
        with silenced():
            trainer = TRAINERS[settings["TRAINER.NAME"]](merge([settings, {"DATASET.SUBSAMPLE_CLASSES": half}]))
        images += [features(model, views) for views in trainer.feeds["test"].centred(model)]
        labels += (trainer.feeds["test"].labels + len(names)).tolist()
        names += trainer.dataset.classnames
    with torch.no_grad():
        guesses = model.scorer(names)(torch.cat(images)).argmax(1).tolist()
    scores[run.parent].append(100 * fmean(guess == label for guess, label in zip(guesses, labels)))
for folder, values in scores.items():
    print(f"{folder}: {fmean(values):.2f} ± {pstdev(values):.2f} ({len(values)})")
