"""The stand-in for a GPU shows the mistakes that a real one would."""

import pytest
import torch

from atprompt.engine.step import EAGER_STEPS, Step

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("not config.option.simulated", reason="needs --gpu --simulated")]


def recorded(compute):
    """A step that has just been recorded, and its batch."""
    step, batch = Step(lambda batch: {"sum": compute(batch["x"]).sum()}, replay=True), {"x": torch.ones(2).cuda()}
    for _ in range(EAGER_STEPS + 1):
        step(batch)
    return step, batch


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: torch.ones(2)[x.long()], "same device"),
        (lambda x: x * x.max().item(), "Reading a value"),
        (lambda x: x[x > 0], "by a mask"),
        (lambda x: x.cpu(), "to the CPU"),
        (lambda x: x * torch.tensor([1.0, 2.0], device="cuda"), "from the CPU"),
    ],
)
def test_it_refuses(mistake, error):
    with pytest.raises(RuntimeError, match=error):
        recorded(mistake)


def test_a_replay_sees_changed_tensors_but_no_python_values_and_no_freed_memory():
    held = {"number": 1, "tensor": torch.ones(()).cuda()}
    step, batch = recorded(lambda x: x * held["number"] * held["tensor"])
    held["number"] = 100
    held["tensor"].fill_(3)
    assert step({"x": 5 * batch["x"]}).item() == 30
    held["tensor"] = held["tensor"] + 1
    with pytest.raises(AssertionError, match="freed"):
        step(batch)
