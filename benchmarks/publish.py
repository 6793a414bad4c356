"""Write the tables and the chart of docs/performance.md from benchmarks/results/."""

import json
import re
from pathlib import Path

import numpy as np

from atprompt import charts
from atprompt.data.dataset import DATASETS
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.resolve import recipe
from atprompt.experiments.tables import paper_table

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/performance.md"
STEP_COLUMNS = {
    "trainer": "Trainer",
    "classes": "Classes",
    "step_ms": "Step, ms",
    "stored_ms": "From the store",
    "plain_step_ms": "Plain",
    "step_ratio": "Ratio",
    "test_ms": "Test, ms",
    "plain_test_ms": "Plain",
    "gib": "GiB",
    "plain_gib": "Plain",
}
PROCESS_COLUMNS = {
    "work": "Command",
    "empty_s": "Empty store, s",
    "warm_s": "Warm store, s",
    "plain_s": "Plain, s",
    "host_gib": "Host GiB",
    "gpu_gib": "GPU GiB",
}
TOWER_COLUMNS = {"work": "Work", "ours": "Ours", "plain": "Plain", "ratio": "Ratio"}


def cell(key, value):
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else value or "–"
    return (
        f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    ) + "×" * key.endswith("ratio")


def table(rows):
    for row in rows:
        row |= {"step_ratio": row["plain_step_ms"] / row["step_ms"]} if "plain_step_ms" in row else {}
    columns = STEP_COLUMNS if "trainer" in rows[0] else PROCESS_COLUMNS if "empty_s" in rows[0] else TOWER_COLUMNS
    keys = [key for key in columns if any(key in row for row in rows)]
    lines = [
        [columns[key] for key in keys],
        ["---"] * len(keys),
        *([cell(key, row.get(key)) for key in keys] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def projection(rows):
    """Hours for ATPrompt's Table 1: each run's steps and test images, at times interpolated by its classes."""

    def ms(trainer, key, classes):
        return np.interp(classes, *zip(*((row["classes"], row[key]) for row in rows if row["trainer"] == trainer)))

    first, hours = paper_table("atprompt-1"), {}
    for name in (row.trainer for row in first.rows if row.trainer):
        hours[name] = np.zeros(2)
        for dataset in (DATASETS[name] for name in first.datasets):
            (classes, pool, _, tested), settings = dataset.sizes, recipe(TRAINERS[name], dataset.__name__)
            epochs, batch, base = (
                settings["OPTIM.MAX_EPOCH"],
                settings["DATALOADER.TRAIN_X.BATCH_SIZE"],
                (classes + 1) // 2,
            )
            steps = [(name, base, epochs * max(1, 16 * base // batch))]
            if "KD" in name:
                steps = [("PromptKD's teacher", base, 20 * 16 * base // 8), (name, classes, epochs * pool // batch)]
            for side, prefix in enumerate(["", "plain_"]):
                total = sum(count * ms(trainer, f"{prefix}step_ms", size) for trainer, size, count in steps)
                hours[name][side] += (
                    len(first.seeds) * (total + tested / 100 * ms(name, f"{prefix}test_ms", base)) / 3.6e6
                )
    hours["All but PromptKD"] = sum(value for name, value in hours.items() if "KD" not in name)
    hours["All"] = hours["All but PromptKD"] + hours["PromptKD"] + hours["ATPPromptKD"]
    return table(
        [
            {"work": f"{name} (hours)", "ours": float(a), "plain": float(b), "ratio": float(b / a)}
            for name, (a, b) in hours.items()
        ]
    )


def chart(rows):
    names = [
        name for name in dict.fromkeys(row["trainer"] for row in rows if "step_ms" in row) if name.startswith("ATP")
    ]
    with charts.figure(PAGE.parent / "img/speed.png", size=(8, 4)) as (axes,):
        for index, classes in enumerate((10, 100, 1000)):
            found = {row["trainer"]: row for row in rows if row["classes"] == classes}
            ratios = [found[name]["plain_step_ms"] / found[name]["step_ms"] for name in names]
            bars = axes.bar(np.arange(len(names)) + 0.27 * (index - 1), ratios, 0.27, label=f"{classes:,} classes")
            axes.bar_label(bars, fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(names)), names, rotation=20, ha="right")
        axes.set(ylabel="Times faster than plain", title="A training step with its images encoded afresh")
        axes.legend()


def main():
    results = {path.stem: json.loads(path.read_text()) for path in HERE.glob("results/*.json")}

    def fill(found):
        device, *suites = found[2].split()
        if suites == ["projection"]:
            return f"{found[1]}{projection(results[device]['trainers']['rows'])}\n{found[3]}"
        rows = [row for suite in suites for row in results[device][suite]["rows"]]
        flags = results[device][suites[0]].get("flags", "")
        machines = "; ".join(dict.fromkeys(results[device][suite]["machine"] for suite in suites))
        command = f"python benchmarks/run.py {' '.join(suites)}{flags}"
        return f"{found[1]}{table(rows)}\n\nOn {machines}, by `{command}`.\n{found[3]}"

    page = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(
        re.sub(r"(<!-- measured: (.*?) -->\n).*?(<!-- end -->)", fill, page, flags=re.DOTALL), encoding="utf-8"
    )
    chart(results["gpu"]["trainers"]["rows"])


if __name__ == "__main__":
    main()
