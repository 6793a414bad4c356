"""The plain baseline: our methods' equations, run the way the authors' releases run them.

Every prompt is padded to 77 tokens, both towers are open_clip's own modules (fp16 on a GPU, fp32 on a CPU), every step
passes its images through the tower and reads its loss, and images come from PIL in a DataLoader.

As a program, it is a whole training, test or prediction process: see `main`.
"""

import copy
import os
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import open_clip
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from atprompt import host
from atprompt.backbones.devices import pick_device
from atprompt.config.reading import read_pairs
from atprompt.engine import models
from atprompt.engine.configure import merge
from atprompt.engine.optim import learning_rate
from atprompt.engine.resolve import resolve
from atprompt.images.augment import AUGMENTATIONS, DRAWS

BICUBIC = transforms.InterpolationMode.BICUBIC


class PlainText:
    """Takes the place of `PackedText`."""

    def __init__(self, clip, sequences, deep_rows=()):
        self.model = clip.model
        tokens = torch.tensor([[*sequence, *[0] * (77 - len(sequence))] for sequence in sequences], device=clip.device)
        self.words, self.soft = clip.model.token_embedding(tokens.clamp(min=0)), tokens < 0
        self.rows, self.ends = (~tokens).clamp(min=0), torch.tensor([len(s) - 1 for s in sequences], device=clip.device)
        self.span = next((i for i, token in enumerate(sequences[0]) if deep_rows and ~token == deep_rows[0]), 0)
        self.prefix = int(self.soft.any(0).cumsum(0).argmax()) + 1

    def __call__(self, table, deep=None):
        return torch.stack([self.encode(one, deep) for one in table])  # CoCoOp's loop over images

    def encode(self, table, deep):
        model, n, x = self.model, self.prefix, self.words
        if len(table):
            soft = torch.nn.functional.embedding(self.rows[:, :n], table)
            x = torch.cat([torch.where(self.soft[:, :n, None], soft, x[:, :n]), x[:, n:]], 1)
        x = (x + model.positional_embedding).to(model.text_projection.dtype)
        for depth, block in enumerate(model.transformer.resblocks):
            if deep is not None and 0 < depth <= len(deep):
                tokens = deep[depth - 1].to(x.dtype).expand(len(x), -1, -1)
                x = torch.cat([x[:, : self.span], tokens, x[:, self.span + tokens.shape[1] :]], 1)
            x = block(x, attn_mask=model.attn_mask)
        return (model.ln_final(x)[torch.arange(len(x), device=x.device), self.ends] @ model.text_projection).float()


class PlainBackbone:
    """Takes the place of `Backbone`, and of its image tower."""

    def __init__(self, name, device):
        precision = "fp16" if device.type == "cuda" else "fp32"
        self.model = (
            open_clip.create_model(f"local-dir:{name}", precision=precision, device=device).eval().requires_grad_(False)
        )
        self.device, self.text, self.scale = (
            device,
            self.model.transformer.resblocks,
            float(self.model.logit_scale.exp()),
        )
        self.embeddings, self.positions = self.model.token_embedding.weight, self.model.positional_embedding
        self.width, self.features = self.model.text_projection.shape
        self.vit = self.image = PlainVision(self.model.visual)


class PlainVision:
    def __init__(self, visual):
        self.visual, self.width, self.dtype = visual, len(visual.class_embedding), visual.conv1.weight.dtype

    def check_depth(self, depth):
        assert depth <= len(self.visual.transformer.resblocks)

    def __call__(self, pixels, prompts=None):
        visual, pixels = self.visual, pixels.to(self.dtype)
        if prompts is None:
            return visual(pixels).float()
        prompts = prompts.to(self.dtype)[:, None].expand(-1, len(pixels), -1, -1)
        x = torch.cat([visual.class_embedding.expand(len(pixels), 1, -1), visual.conv1(pixels).flatten(2).mT], 1)
        x = visual.ln_pre(torch.cat([(x + visual.positional_embedding).to(self.dtype), prompts[0]], 1))
        for depth, block in enumerate(visual.transformer.resblocks):
            x = block(torch.cat([x[:, : -prompts.shape[2]], prompts[depth]], 1) if 0 < depth < len(prompts) else x)
        return (visual.ln_post(x[:, 0]) @ visual.proj).float()


plain_backbone = cache(PlainBackbone)


@contextmanager
def padded():
    in_turn = mock.patch("atprompt.engine.method.side_by_side", lambda first, second, _: (first(), second()))
    with mock.patch("atprompt.prompts.prompt.PackedText", PlainText), in_turn:
        yield


def plain_copy(model):
    """Call it, and use the copy, under `padded()`."""
    twin = models.new_model(model.cfg, plain_backbone(model.clip.name, model.clip.device), model.classes, model.layout)
    twin.notes, twin.extras = model.notes, copy.copy(model.extras)
    if "teacher" in model.notes:
        twin.teacher = plain_copy(model.teacher).requires_grad_(False)
    return twin


class PlainStep:
    def __init__(self, model):
        self.model, self.rng = model, np.random.default_rng(0)
        self.optimizer = torch.optim.SGD(model.parameters(), model.cfg.OPTIM.LR, momentum=0.9, weight_decay=5e-4)

    def inputs(self, pixels, labels):
        model, image = self.model, self.model.clip.image
        batch = {"images": pixels if model.prompts_images else None, "labels": labels}
        if hasattr(model, "adtriplet"):  # six passes; the images stand in for their partners
            changes = [list(AUGMENTATIONS.values())[kind] for kind in self.rng.choice(len(AUGMENTATIONS), 2, False)]
            views = [
                view
                for _ in range(2)
                for view in [pixels, *(f(pixels, self.rng.random((len(pixels), DRAWS))) for f in changes)]
            ]
            return batch | {"images": torch.stack([image(view) for view in views], 1).unflatten(1, (2, 3))}
        if "teacher" in model.notes:
            return batch | {"teacher": model.teacher.encode(pixels)}
        if model.prompts_images:
            return batch | ({"frozen": image(pixels)} if "PROMPTSRC" in model.keys else {})
        return batch | {"images": image(pixels)}

    def __call__(self, pixels, labels):
        with torch.no_grad():
            batch = self.inputs(pixels, labels)
        loss = self.model.losses(batch)["loss"]
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if hasattr(self.model, "candidates"):  # the search's second step, on 100 validation images
            with torch.no_grad():
                self.model.logits(
                    self.model.clip.image(pixels[:1].expand(100, -1, -1, -1)), self.model.text(self.model.classes)
                )
        return loss.item()


@torch.no_grad()
def plain_test(model, pixels):
    """The releases encode the class names again for every batch."""
    return model.scorer(model.classes)(model.encode(pixels)).argmax(1).cpu()


class Files(torch.utils.data.Dataset):
    def __init__(self, items, training):
        crop = [transforms.RandomResizedCrop(224, interpolation=BICUBIC), transforms.RandomHorizontalFlip()]
        centre = [transforms.Resize(224, BICUBIC), transforms.CenterCrop(224)]
        normalise = transforms.Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
        self.items, self.transform = (
            items,
            transforms.Compose([*(crop if training else centre), transforms.ToTensor(), normalise]),
        )

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(Image.open(self.items[index][0]).convert("RGB")), self.items[index][1]


def loader(items, size, training=False):
    workers, pin = min(8, os.cpu_count()), torch.cuda.is_available()
    drop = training and len(items) >= size
    return DataLoader(Files(items, training), size, training, num_workers=workers, pin_memory=pin, drop_last=drop)


def main(task, *words):
    """`train KEY VALUE ...`, `test KEY VALUE ...`, or `predict IMAGES KEY VALUE ...`. Tests use an untrained prompt."""
    cfg, device = resolve(merge([read_pairs(words[task == "predict" :])])), pick_device()
    data = host.DATASET_REGISTRY.get(cfg.DATASET.NAME)(cfg)
    with padded():
        model = models.new_model(cfg, PlainBackbone(cfg.MODEL.BACKBONE.NAME, device), data.classnames)
        if task == "train":
            step, batches = PlainStep(model), loader(data.train_x, cfg.DATALOADER.TRAIN_X.BATCH_SIZE, training=True)
            for epoch in range(cfg.OPTIM.MAX_EPOCH):
                step.optimizer.param_groups[0]["lr"] = learning_rate(
                    cfg.OPTIM, cfg.OPTIM.LR, epoch, cfg.OPTIM.MAX_EPOCH
                )
                for pixels, labels in batches:
                    step(pixels.to(device), labels.to(device))
        items = [(file, 0) for file in Path(words[0]).rglob("*.jpg")] if task == "predict" else data.test
        for pixels, _ in loader(items, 100):
            plain_test(model.eval(), pixels.to(device))


if __name__ == "__main__":
    main(*sys.argv[1:])
