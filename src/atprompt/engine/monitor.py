"""Follow training: running means, log lines, a progress bar and TensorBoard scalars."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from atprompt.console import progress, say
from atprompt.errors import require


class Monitor:
    """Values stay on the device between reports, so that the steps in between never wait for it."""

    def __init__(self, folder: Path, first_epoch: int, epochs: int, steps: int, every: int) -> None:
        self.epochs, self.steps, self.every = epochs, steps, every
        self.done = self.first = first_epoch * steps
        self.last = epochs * steps
        folder.mkdir(exist_ok=True)
        # Written in this thread, unlike SummaryWriter's, so that a full disk is an error and not a stall.
        self.writer = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("wb", buffering=0))
        self._event(file_version="brain.Event:2")
        restart = SessionLog(status=SessionLog.START)  # makes TensorBoard drop a broken run's later steps
        self._event(step=self.first, session_log=restart)
        self.bar = progress("Training", self.last, self.first)
        self.started = time.monotonic()

    def end_at(self, steps: int) -> None:
        """For a run whose last epoch is cut short, so that it takes `steps` in all."""
        self.last = self.bar.total = steps

    def add(self, names: list[str], values: Tensor, rate: float) -> None:
        epoch, step = divmod(self.done, self.steps)
        self.total: Tensor = self.total + values if step else values.clone()
        self.done += 1
        self.bar.update()
        if (step + 1) % self.every and step + 1 < self.steps and self.done < self.last:
            return
        require(
            self.total.isfinite().all(),
            f"The loss is not finite in epoch {epoch + 1}, so training stopped. The last good checkpoint is kept. "
            "Lower OPTIM.LR, or set PREC to fp32.",
        )
        means = dict(zip(names, (self.total / (step + 1)).tolist()))
        pace = (time.monotonic() - self.started) / (self.done - self.first)
        eta = timedelta(seconds=round(pace * (self.last - self.done)))
        shown = " ".join(f"{name} {value:.4f}" for name, value in means.items())
        say(f"epoch [{epoch + 1}/{self.epochs}] batch [{step + 1}/{self.steps}] {shown} lr {rate:.4e} eta {eta}")
        self.write("train", means | {"lr": rate}, self.done - 1)

    def write(self, group: str, scalars: dict[str, float], step: int) -> None:
        values = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in scalars.items()]
        self._event(step=step, summary=Summary(value=values))

    def _event(self, **fields: Any) -> None:
        self.writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def close(self) -> None:
        self.bar.close()
        self.writer.close()
