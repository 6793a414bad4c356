"""Write the tables and the chart of the classifier's accuracy and of reduced precision, from benchmarks/results/."""

import pandas as pd
from pages import DOCS, markdown, recorded, rewrite

from atprompt import charts

CONTENDERS = ["fit", "logistic on SigLIP 2", "logistic on DINOv2-B"]
TRUST = {
    "calibration error": "Calibration error, points",
    "others unknown": "Other tasks' images marked unknown, %",
    "own unknown": "Its own test images marked unknown, %",
    "interval holds": "Fits whose interval holds the test accuracy, %",
    "gain, pile whole": "Gain from a pile of all test images, points",
    "gain, pile unbalanced": "From an unbalanced pile",
    "gain, pile lacking classes": "From a pile of a third of the classes",
    "gain, pile with junk": "From a pile with other tasks' images",
}
INT8_COUNTS = {"images": "Test images", "changed": "Answers that change", "spoilt": "Of those, from right to wrong"}
PRECISIONS = {"fp16": "fp16, as on a GPU", "bf16": "bf16", "default": "fp32 forward, bf16 backward"}


def by_task():
    """Each figure's mean over the draws, for each number of shots and task."""
    return pd.DataFrame(recorded("classifier")["rows"]).groupby(["shots", "task"], sort=False).mean()


def cells(values):
    return ["–" if pd.isna(value) else f"{value:.1f}" for value in values]


def accuracy_table():
    means = by_task()
    rows = [(0, "zero-shot", means.loc[1]["zero-shot"])]
    rows += [(shots, name, means.loc[shots][name]) for shots in means.index.unique("shots") for name in CONTENDERS]
    lines = [[str(shots), name, *cells([*tasks, tasks.mean()])] for shots, name, tasks in rows]
    return markdown(["Shots", "Classifier", *means.index.unique("task"), "Mean"], lines)


def trust_table():
    means = by_task().groupby("shots").mean()
    return markdown(["Shots", *map(str, means.index)], [[title, *cells(means[key])] for key, title in TRUST.items()])


def int8_table():
    counts = pd.DataFrame(recorded("int8")["rows"]).set_index("task")
    accuracies = {title: 100 * counts[key] / counts["images"] for key, title in [("usual", "bf16"), ("int8", "int8")]}
    rows = [[f"Accuracy in {title}, %", *cells([*tasks, tasks.mean()])] for title, tasks in accuracies.items()]
    rows += [[title, *(f"{n:,}" for n in [*counts[key], counts[key].sum()])] for key, title in INT8_COUNTS.items()]
    return markdown(["Default `fit`, 16 shots", *counts.index, "Mean or sum"], rows)


def gradient_table():
    def span(errors):
        return f"{min(errors):.2f} to {max(errors):.2f}%"

    rows = [[row["trainer"], *(span(row[key]) for key in PRECISIONS)] for row in recorded("gradients")["rows"]]
    return markdown(["Trainer", *PRECISIONS.values()], rows)


def fp16_table():
    header = ["Trainer", "First gradient", "Update over the run", "Largest change of a logit", "Skipped steps"]
    found = recorded("fp16")
    formats = ["{trainer}", "{gradient:.2f}%", "{update:.2f}%", "{logits:.2f}", "{skipped}"]
    rows = [[cell.format(**row) for cell in formats] for row in found["rows"]]
    return f"{markdown(header, rows)}\n\nMeasured on {found['machine']}."


def chart():
    errors = 100 - by_task().groupby("shots").mean()[CONTENDERS].rename(columns={"fit": "atprompt fit"})
    with charts.figure(DOCS / "img/errors.png", size=(6.5, 3)) as (axes,):
        errors.plot.bar(ax=axes, rot=0, width=0.8, color=["#e6550d", "#969696", "#cccccc"])
        for bars in axes.containers:
            axes.bar_label(bars, fmt="%.1f", fontsize=9)
        axes.set(xlabel="Training images a class", ylabel="Test errors, %", title="Mean of six real tasks")


NAMED = {
    "classifier": accuracy_table,
    "trust": trust_table,
    "int8": int8_table,
    "gradients": gradient_table,
    "fp16": fp16_table,
}
TABLES = {"accuracy": lambda name: NAMED[name]()}

if __name__ == "__main__":
    rewrite(TABLES)
    chart()
