"""The same sweep on Dask distributed. A task is one group of runs that share features."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from atprompt.errors import UserError, optional, require
from atprompt.experiments.protocols import Job
from atprompt.experiments.sweep import Outcome, run_group
from atprompt.host import plugins

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def _visible_gpus() -> list[str]:
    """The GPUs that PyTorch sees, as CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def local_cluster(workers: str) -> Any:
    """`workers` processes, or one per GPU for "gpus". They take the visible GPUs in turn, and share the cores."""
    distributed = optional("distributed", "dask")
    gpus = _visible_gpus()
    require(workers != "gpus" or gpus, "PyTorch sees no GPU. Give --workers a number instead.")
    require(
        workers == "gpus" or (workers.isdigit() and int(workers)),
        f"--workers takes gpus or a number above 0, not {workers!r}.",
    )
    count = len(gpus) if workers == "gpus" else int(workers)
    threads = str(max(1, torch.get_num_threads() // count))

    def worker(index: int) -> dict[str, Any]:
        environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        return {"cls": distributed.Nanny, "options": LOOPBACK | {"nthreads": 1, "memory_limit": 0, "env": environment}}

    scheduler = {"cls": distributed.Scheduler, "options": LOOPBACK | {"port": 0}}
    return distributed.SpecCluster(
        {index: worker(index) for index in range(count)}, scheduler, silence_logs=logging.ERROR
    )


def run_on_cluster(groups: list[list[Job]], scheduler: str = "", workers: str = "") -> Iterator[Outcome]:
    """When a worker dies, Dask gives its group to another, which skips what is finished and resumes the rest."""
    distributed = optional("distributed", "dask")
    with ExitStack() as stack:
        try:
            address = scheduler or stack.enter_context(local_cluster(workers))
            client = stack.enter_context(distributed.Client(address))
        except OSError as error:
            raise UserError(f"Cannot reach the Dask scheduler: {error}. Check its address.") from error
        tasks = {client.submit(run_group, group, dict(plugins.imported), pure=False): group for group in groups}
        for task in distributed.as_completed(tasks):
            if task.status == "finished":
                yield from task.result()
            else:
                reason = "the cluster went away" if task.cancelled() else repr(task.exception())
                yield from (Outcome(job.folder, reason, failed=True) for job in tasks[task])
