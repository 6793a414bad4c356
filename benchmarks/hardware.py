"""How a result names the machine that it was measured on."""

import re
from pathlib import Path

import torch

from atprompt.machine import usable_cores

LIBRARY = f"PyTorch {torch.__version__.partition('+')[0]}"


def processor():
    """With its family and model, as a virtual machine gives one name to processors of very different speeds."""
    numbers = dict(re.findall(r"^(?:cpu )?(family|model)\s*: (\d+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    details = ", ".join(map(" ".join, numbers.items()))
    return torch.cpu.get_capabilities()["cpu_name"] + (f" ({details})" if details else "")


def machine(cpu_time=False):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else processor()
    cores = "one thread, in CPU time" if cpu_time else f"{usable_cores()} CPU core{'s' * (usable_cores() > 1)}"
    return f"{device}, {cores}, {LIBRARY}"
