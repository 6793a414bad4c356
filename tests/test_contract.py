"""What every trainer that learns must do. Registering a trainer gets it tested here."""

import json
import re

import plain
import pytest
import torch
from miniatures import NAMES, picture

import atprompt
from atprompt import host
from atprompt.engine.declaration import TRAINERS
from atprompt.runs.checkpoint import Checkpoint

pytestmark = pytest.mark.gpu
LEARNERS = [trainer.__name__ for trainer in TRAINERS if trainer.has_optimizer()]
IMAGES = [picture(label, 99) for label in range(4)]
# On a GPU, whose sums have no fixed order, as a share of how far training moved. Lost momentum gives over 0.2.
RESUME_TOLERANCE = 0.05


class Killed(Exception):
    pass


def frozen_tensors(clip):
    return [clip.text.vocabulary, *clip.text.buffers(), *clip.image.buffers()]


def moved(tensors, start):
    return torch.cat([(tensors[key] - first.cpu()).flatten() for key, first in start.items()])


def loss_before_fit(trainer, student):
    """PromptKD fits its projector before the first step, so no epoch's loss is that of an untrained `student`."""
    student.learn_from(trainer.model.state.teacher, trainer.model.state.classes)
    return min(student.losses(batch)["loss"].item() for batch in trainer.batches())


@pytest.mark.parametrize("name", LEARNERS)
def test_contract(name, build, train, tmp_path, capsys):
    settings = {
        "OPTIM.MAX_EPOCH": 5,
        "OPTIM.WARMUP_EPOCH": 0,
        "TRAIN.CHECKPOINT_FREQ": 2,
        "DATALOADER.TRAIN_X.BATCH_SIZE": 4,
    }
    trainer = build(name, **settings)
    exact = trainer.device.type == "cpu"
    assert isinstance(trainer, host.TrainerX) and host.TRAINER_REGISTRY.get(name) is type(trainer)
    start = {key: tensor.detach().clone() for key, tensor in trainer.model.named_parameters()}
    clip = [tensor.clone() for tensor in frozen_tensors(trainer.clip)]
    trainer.train()

    # Only the intended tensors change, and the loss falls.
    assert all(not torch.equal(tensor, start[key]) for key, tensor in trainer.model.named_parameters())
    assert all(map(torch.equal, clip, frozen_tensors(trainer.clip)))
    assert sum(tensor.numel() for tensor in start.values()) < 100_000
    losses = [float(loss) for loss in re.findall(r"/5\] batch \S+ loss (\S+)", capsys.readouterr().out)]
    first = loss_before_fit(trainer, build(name, **settings).model) if "KD" in name else losses[0]
    assert len(losses) == 5 and losses[-1] < first

    # Saving and loading keep the logits, and any class names work.
    loaded = atprompt.load(tmp_path / "run")
    loaded.save(tmp_path / "copy")
    in_memory = atprompt.Classifier(trainer.model.eval(), loaded.checkpoint)
    assert loaded.classes == NAMES[:3]
    for classes in (None, ["tabby cat", "lynx"], ["lynx", NAMES[1], "tabby cat", NAMES[0]]):
        logits = loaded.logits(IMAGES, classes)
        assert logits.shape == (4, len(classes or loaded.classes)) and logits.isfinite().all()
        assert torch.equal(logits, in_memory.logits(IMAGES, classes))
        assert torch.equal(logits, atprompt.load(tmp_path / "copy").logits(IMAGES, classes))
    backwards = loaded.logits(IMAGES, classes[::-1]).flip(1)
    torch.testing.assert_close(backwards, logits, atol=1e-4 if exact else 0.05, rtol=0)

    # Resuming is exact.
    broken = build(name, **settings, OUTPUT_DIR=str(tmp_path / "again"))
    run_epoch = broken.run_epoch

    def die_in_third_epoch():
        run_epoch()
        if broken.epoch == 2:
            raise Killed

    broken.run_epoch = die_in_third_epoch
    with pytest.raises(Killed):
        broken.train()
    assert "Resuming from epoch 2" in train(name, **settings, OUTPUT_DIR=tmp_path / "again")
    whole, resumed = (Checkpoint.read(tmp_path / run / "model.safetensors").tensors for run in ("run", "again"))
    assert resumed.keys() == whole.keys()
    if exact:
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert plain.gap(moved(resumed, start), moved(whole, start)) < RESUME_TOLERANCE

    if trainer.test_split == "test":
        train(
            name,
            "--eval-only",
            "--model-dir",
            tmp_path / "run",
            OUTPUT_DIR=tmp_path / "new",
            **{"DATASET.SUBSAMPLE_CLASSES": "new"},
        )
        assert json.loads((tmp_path / "new/results.json").read_text())["total"] == 9
