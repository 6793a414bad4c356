"""Write the tables and the chart of docs/performance.md from benchmarks/results/."""

import numpy as np
from pages import DOCS, markdown, recorded, rewrite

from atprompt import charts

# Each kind of table, by a key that only its rows have: the heading of each column.
COLUMNS = {
    "trainer": {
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
    },
    "empty_s": {
        "work": "Command",
        "empty_s": "Empty store, s",
        "warm_s": "Warm store, s",
        "plain_s": "Plain, s",
        "host_gib": "Host GiB",
        "gpu_gib": "GPU GiB",
    },
    "ours_s": {
        "work": "Command",
        "ours_s": "Seconds",
        "other_s": "Version 0.1.0",
        "ours_host_gib": "GiB",
        "other_host_gib": "Version 0.1.0",
    },
    "small_s": {"work": "Work", "small_s": "Small, s", "large_s": "Large, s", "large_host_gib": "Large, GiB"},
    "autocast": {
        "work": "Work, ms",
        "ours": "Ours",
        "autocast": "open_clip, bf16",
        "autocast_ratio": "Ratio",
        "compiled": "Compiled",
        "compiled_ratio": "Ratio",
        "plain": "Plain",
        "plain_ratio": "Ratio",
        "onnx": "ONNX fp32",
        "onnx_int8": "ONNX int8",
    },
    "ratio": {"work": "Work", "ours": "Ours", "plain": "Plain", "ratio": "Ratio"},
}
RATIOS = {
    "step_ratio": ("plain_step_ms", "step_ms"),
    "autocast_ratio": ("autocast", "ours"),
    "compiled_ratio": ("compiled", "ours"),
    "plain_ratio": ("plain", "ours"),
}


def with_ratios(row):
    return row | {name: row[theirs] / row[ours] for name, (theirs, ours) in RATIOS.items() if theirs in row}


def cell(key, value):
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else value or "–"
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}" + "×" * key.endswith("ratio")


def table(rows):
    columns = next(columns for key, columns in COLUMNS.items() if key in rows[0])
    rows = list(map(with_ratios, rows))
    keys = [key for key in columns if any(key in row for row in rows)]
    body = [[cell(key, row.get(key)) for key in keys] for row in rows]
    return markdown([columns[key] for key in keys], body)


def measured(file, *names):
    """These suites of one results file, and how they were run."""
    suites = [recorded(file)[name] for name in names]
    rows = [row for suite in suites for row in suite["rows"]]
    machines = "; ".join(dict.fromkeys(suite["machine"] for suite in suites))
    command = f"python benchmarks/run.py {' '.join(names)}{suites[0].get('flags', '')}"
    return f"{table(rows)}\n\nOn {machines}, by `{command}`."


def chart(rows):
    ratios = {
        (row["trainer"], row["classes"]): row["step_ratio"] for row in map(with_ratios, rows) if "step_ratio" in row
    }
    names = list(dict.fromkeys(name for name, _ in ratios if name.startswith("ATP")))
    with charts.figure(DOCS / "img/speed.png", size=(8, 4)) as (axes,):
        for index, classes in enumerate((10, 100, 1000)):
            places, heights = np.arange(len(names)) + 0.27 * (index - 1), [ratios[name, classes] for name in names]
            axes.bar_label(axes.bar(places, heights, 0.27, label=f"{classes:,} classes"), fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(names)), names, rotation=20, ha="right")
        axes.set(ylabel="Times faster than plain", title="A training step on a GPU, with its images encoded afresh")
        axes.legend()


TABLES = {"measured": measured}

if __name__ == "__main__":
    rewrite(TABLES)
    chart(recorded("gpu")["trainers"]["rows"])
