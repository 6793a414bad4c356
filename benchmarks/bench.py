"""What every suite shares: the run's options, and its clock."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import inputs
import torch

GPU = torch.cuda.is_available()
ROUNDS = 3
LONG = 2.5  # seconds; work that takes longer is timed once, since warming up is a small part of it


@dataclass(eq=False)
class Bench:
    """The options of run.py, and a folder `work` for inputs and outputs."""

    work: Path
    classes: list[int]
    trainers: list[str] | None
    predicted: int
    baseline: bool
    against: str | None
    cpu_time: bool
    miniature: bool

    def backbone(self, name="ViT-B/16"):
        return inputs.narrow_backbone(self.work) if self.miniature else inputs.backbone(self.work, name)

    def count(self, real):
        """A number of classes or images."""
        return min(real, 4) if self.miniature else real

    def race(self, contenders):
        """Each function's milliseconds, by name: the median of rounds in which they take turns, after a warm-up."""
        first = {name: self.seconds(work) for name, work in contenders.items()}
        rounds = {name: [] for name, seconds in first.items() if seconds < LONG and not self.miniature}
        repeats = dict.fromkeys(rounds, 1)
        if GPU:  # a round must be long enough to fill the device's queue
            repeats = {name: max(1, int(0.05 / self.seconds(contenders[name]))) for name in rounds}
        for _ in range(ROUNDS):
            for name, times in rounds.items():
                times.append(self.seconds(contenders[name], repeats[name]))
        return {name: 1e3 * statistics.median(rounds.get(name, [first[name]])) for name in contenders}

    def seconds(self, work, repeats=1):
        start = self._now()
        for _ in range(repeats):
            work()
        return (self._now() - start) / repeats

    def _now(self):
        if GPU:
            torch.cuda.synchronize()
        return time.process_time() if self.cpu_time else time.perf_counter()
