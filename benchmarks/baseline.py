"""The plain baseline: our trainers, run the way the authors' releases run.

Every prompt is padded to 77 tokens, both towers are open_clip's own modules (fp16 on a GPU, fp32 on a CPU), nothing is
stored or replayed, and every step passes its images through the tower.

As a program, it is a whole training or test process, with images from PIL in a DataLoader: see `main`.
"""

import os
import sys
from contextlib import contextmanager
from functools import cache, cached_property
from unittest import mock

import open_clip
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from atprompt.backbones.adaptation import FROZEN, Reading
from atprompt.backbones.backbone import Backbone
from atprompt.backbones.devices import Precision
from atprompt.backbones.towers import ImageTower, TextTower
from atprompt.config.reading import read_pairs
from atprompt.engine.configure import merge
from atprompt.engine.trainer import trainer_class
from atprompt.images.loaded import Loaded
from atprompt.machine import usable_cores

BICUBIC = transforms.InterpolationMode.BICUBIC


def with_tokens(x, tokens, block):
    """The states that enter `block`, with an adaptation's inserted `tokens` after the first."""
    if tokens is None or block not in tokens.blocks:
        return x
    values = tokens.values[block - tokens.first].to(x.dtype).expand(len(x), -1, -1)
    if block == tokens.first:
        return torch.cat([x[:, :1], values, x[:, 1:]], 1)
    if tokens.share != 1:
        values = x[:, 1 : 1 + tokens.count].lerp(values, tokens.share)
    return torch.cat([x[:, :1], values, x[:, 1 + tokens.count :]], 1)


def tokens_only(adaptation):
    if adaptation.low_rank or adaptation.norms or adaptation.read_pooled:
        raise NotImplementedError("The baseline has only methods that add tokens.")


class PlainImage(ImageTower):
    replayable = False

    def __init__(self, visual):
        super().__init__()
        self.visual, self.dtype = visual, visual.conv1.weight.dtype
        self.width, self.features = visual.proj.shape
        self.depth = self.poolable = len(visual.transformer.resblocks)

    def project(self, states):
        return states @ self.visual.proj.float()

    def read(self, pixels, adaptation=FROZEN):
        tokens_only(adaptation)
        visual, pixels, tokens = self.visual, pixels.to(self.dtype), adaptation.inserted
        frozen = visual(pixels).float() if tokens is None or adaptation.read_plain else None
        if tokens is None:
            return Reading(frozen, plain=frozen)
        x = torch.cat([visual.class_embedding.expand(len(pixels), 1, -1), visual.conv1(pixels).flatten(2).mT], 1)
        x = visual.ln_pre(with_tokens((x + visual.positional_embedding).to(self.dtype), tokens, 0))
        for index, block in enumerate(visual.transformer.resblocks):
            x = block(with_tokens(x, tokens, index) if index else x)
        x = visual.ln_post(x[:, : 1 + tokens.count])
        return Reading((x[:, 0] @ visual.proj).float(), x[:, 1:].float(), plain=frozen)


class PlainText(TextTower):
    replayable = False

    def __init__(self, model, tokenizer):
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        self.device, self.dtype = model.text_projection.device, model.text_projection.dtype
        self.width, self.features = model.text_projection.shape
        self.depth = len(model.transformer.resblocks)

    def embed(self, tokens):
        return self.model.token_embedding.weight[list(tokens)].float().cpu()

    def prepare(self, sequences, deep_rows=(), inserted=0):
        return PaddedSentences(self, sequences, deep_rows, inserted)


class PaddedSentences:
    def __init__(self, tower, sequences, deep_rows, inserted):
        self.model, self.dtype, device = tower.model, tower.dtype, tower.device
        tokens = torch.tensor([tower.tokenizer.padded(sequence) for sequence in sequences], device=device)
        self.words = self.model.token_embedding(tokens.clamp(min=0))
        self.ends = torch.tensor([1 + inserted + len(sequence) for sequence in sequences], device=device)
        self.soft = torch.where(tokens < 0)
        self.soft_rows = ~tokens[self.soft]
        *self.deep, self.deep_order = torch.where(~tokens[..., None] == tokens.new_tensor(deep_rows))
        self.mask = torch.full((tokens.shape[1] + inserted,) * 2, -torch.inf, device=device).triu(1)

    def __call__(self, table, adaptation=FROZEN):
        tokens_only(adaptation)
        return torch.stack([self.encode(soft, adaptation) for soft in table])  # CoCoOp's loop over images

    def encode(self, soft, adaptation):
        model, replaced = self.model, adaptation.replaced
        x = self.words.index_put(self.soft, soft.index_select(0, self.soft_rows).to(self.words.dtype))
        x = (x + model.positional_embedding).to(self.dtype)
        for index, block in enumerate(model.transformer.resblocks):
            if replaced and index in replaced.blocks:
                values = replaced.values[index - replaced.first].index_select(0, self.deep_order)
                x = x.index_put(tuple(self.deep), values.to(x.dtype))
            x = with_tokens(x, adaptation.inserted, index)
            x = block(x, attn_mask=self.mask[: x.shape[1], : x.shape[1]])
        ends = model.ln_final(x)[torch.arange(len(x), device=x.device), self.ends]
        return (ends @ model.text_projection).float()


class PlainBackbone(Backbone):
    """From a folder of open_clip's."""

    @cached_property
    def model(self):
        precision = "fp16" if self.device.type == "cuda" else "fp32"
        model = open_clip.create_model(f"local-dir:{self.name}", precision=precision, device=self.device)
        return model.eval().requires_grad_(False)

    def _image_tower(self, *_):
        return PlainImage(self.model.visual)

    def _text_tower(self, *_):
        return PlainText(self.model, self.tokenizer)


@cache
def plain_backbone(name, device):
    return PlainBackbone(name, device, Precision.named("fp16" if device.type == "cuda" else "fp32", device))


@contextmanager
def plainly():
    """Within it, every trainer and teacher runs on plain towers, one after the other, and without the store."""
    with (
        mock.patch("atprompt.engine.models.load_backbone", lambda name, device, _: plain_backbone(name, device)),
        mock.patch("atprompt.engine.step._side_stream", lambda device, **_: torch.cuda.current_stream(device)),
        mock.patch.dict(os.environ, ATPROMPT_CACHE_GB="0"),
    ):
        yield


@torch.no_grad()
def plain_test(model, pixels):
    """The releases encode the class names again for every batch."""
    return model.scorer(model.classes)(model.encode(pixels)).argmax(1).cpu()


class Files(torch.utils.data.Dataset):
    def __init__(self, items, how, training):
        crop = [transforms.RandomResizedCrop(how.size, interpolation=BICUBIC), transforms.RandomHorizontalFlip()]
        centre = [transforms.Resize(how.size, BICUBIC), transforms.CenterCrop(how.size)]
        to_pixels = [transforms.ToTensor(), transforms.Normalize(how.mean, how.std)]
        self.items, self.transform = items, transforms.Compose([*(crop if training else centre), *to_pixels])

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return index, self.transform(Image.open(self.items[index].impath).convert("RGB"))


def loader(trainer, split, size):
    training, workers = split == "train", min(8, usable_cores())
    files = Files(trainer.feeds[split].items, trainer.model.preprocess, training)
    # Forked, as on the authors' Python. Workers that import PyTorch anew in each epoch would flatter us.
    options = {"num_workers": workers, "multiprocessing_context": "fork", "pin_memory": torch.cuda.is_available()}
    return DataLoader(files, size, shuffle=training, drop_last=training, **options)


def main(task, *pairs):
    """`train KEY VALUE ...` trains and tests. `test KEY VALUE ...` tests an untrained prompt, which takes as long."""
    cfg = merge([read_pairs(pairs)])
    with plainly():
        trainer = trainer_class(cfg.TRAINER.NAME)(cfg)
        if task == "train":
            batches = loader(trainer, "train", trainer.plan()[0])
            for epoch in range(trainer.max_epoch):
                trainer.optimizers[0].set_epoch(epoch, trainer.max_epoch)
                for index, pixels in batches:
                    batch = trainer.inputs(Loaded(index.numpy(), pixels.to(trainer.device)))
                    trainer.forward_backward(batch)["loss"].item()
        for _, pixels in loader(trainer, "test", 100):
            plain_test(trainer.model.eval(), pixels.to(trainer.device))


if __name__ == "__main__":
    main(*sys.argv[1:])
