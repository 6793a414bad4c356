"""The few names of Dassl that our trainers use, for installations without it."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from atprompt.errors import one_of
from atprompt.files import write

DEFAULTS = {
    "OUTPUT_DIR": "./output",
    "RESUME": "",
    "SEED": -1,
    "USE_CUDA": True,
    "VERBOSE": True,
    "INPUT": {
        "SIZE": (224, 224),
        "INTERPOLATION": "bilinear",
        "TRANSFORMS": (),
        "RRCROP_SCALE": (0.08, 1.0),
        "PIXEL_MEAN": [0.485, 0.456, 0.406],
        "PIXEL_STD": [0.229, 0.224, 0.225],
    },
    "DATASET": {"ROOT": "", "NAME": "", "NUM_SHOTS": -1, "SOURCE_DOMAINS": (), "TARGET_DOMAINS": ()},
    "DATALOADER": {
        "NUM_WORKERS": 4,
        "K_TRANSFORMS": 1,
        "RETURN_IMG0": False,
        "TRAIN_X": {"BATCH_SIZE": 32, "SAMPLER": "RandomSampler"},
        "TEST": {"BATCH_SIZE": 32, "SAMPLER": "SequentialSampler"},
    },
    "MODEL": {"INIT_WEIGHTS": "", "BACKBONE": {"NAME": ""}, "HEAD": {"NAME": ""}},
    "OPTIM": {
        "NAME": "adam",
        "LR": 3e-4,
        "WEIGHT_DECAY": 5e-4,
        "MOMENTUM": 0.9,
        "SGD_DAMPNING": 0,
        "SGD_NESTEROV": False,
        "ADAM_BETA1": 0.9,
        "ADAM_BETA2": 0.999,
        "MAX_EPOCH": 10,
        "LR_SCHEDULER": "single_step",
        "STEPSIZE": (-1,),
        "GAMMA": 0.1,
        "WARMUP_EPOCH": -1,
        "WARMUP_TYPE": "linear",
        "WARMUP_CONS_LR": 1e-5,
        "WARMUP_MIN_LR": 1e-5,
        "WARMUP_RECOUNT": True,
    },
    "TRAIN": {"CHECKPOINT_FREQ": 0, "PRINT_FREQ": 10},
    "TEST": {
        "EVALUATOR": "Classification",
        "SPLIT": "test",
        "FINAL_MODEL": "last_step",
        "NO_TEST": False,
        "PER_CLASS_RESULT": False,
        "COMPUTE_CMAT": False,
    },
    "TRAINER": {"NAME": ""},
}


def get_cfg_default() -> CfgNode:
    return CfgNode(DEFAULTS)


class Registry:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.classes: dict[str, Any] = {}

    def register(self, obj: type, force: bool = False) -> None:
        """A later class of the same name wins, with Dassl's `force` or without."""
        self.classes[obj.__name__] = obj

    def get(self, name: str) -> Any:
        return self.classes[one_of(self.kind, name, self.classes)]

    def registered_names(self) -> list[str]:
        return list(self.classes)


TRAINER_REGISTRY = Registry("trainer")
DATASET_REGISTRY = Registry("dataset")


class DatasetBase:
    def __init__(self, train_x: list[Any], val: list[Any] | None, test: list[Any]) -> None:
        self.train_x, self.val, self.test = train_x, val, test
        self.lab2cname = dict(sorted({item.label: item.classname for item in train_x}.items()))
        self.classnames = list(self.lab2cname.values())
        self.num_classes = len(self.classnames)


class DataManager:
    """Holds the dataset. It has no loaders: on this host, every image takes the fast path."""

    train_loader_x: Any = None
    train_loader_u: Any = None
    val_loader: Any = None
    test_loader: Any = None

    def __init__(self, cfg: CfgNode, dataset_wrapper: type | None = None) -> None:
        self.dataset = DATASET_REGISTRY.get(cfg.DATASET.NAME)(cfg)
        self.num_classes, self.lab2cname = self.dataset.num_classes, self.dataset.lab2cname


class Classification:
    """Accuracy and macro F1, in the lines that CoOp's `parse_test_res.py` reads."""

    def __init__(self, cfg: CfgNode, lab2cname: dict[int, str]) -> None:
        self.cfg, self.names = cfg, lab2cname
        self.reset()

    def reset(self) -> None:
        self.pairs: list[Tensor] = []

    def process(self, mo: Tensor, gt: Tensor) -> None:
        self.pairs.append(torch.stack([gt, mo.argmax(1)]))

    def evaluate(self) -> dict[str, float]:
        truth, guess = torch.cat(self.pairs, 1).cpu().numpy()
        count = len(self.names)
        total, guessed, correct = (np.bincount(x, minlength=count) for x in (truth, guess, truth[truth == guess]))
        present = np.flatnonzero(total)
        accuracy = 100 * float(correct.sum() / total.sum())
        f1 = 100 * float(np.mean(2 * correct[present] / (total + guessed)[present]))
        results = {"accuracy": accuracy, "error_rate": 100 - accuracy, "macro_f1": f1}
        print(f"=> result\n* total: {total.sum():,}\n* correct: {correct.sum():,}")
        print(f"* accuracy: {accuracy:.1f}%\n* error: {100 - accuracy:.1f}%\n* macro_f1: {f1:.1f}%")
        if self.cfg.TEST.PER_CLASS_RESULT:
            print("=> per-class result")
            recall = 100 * correct / total.clip(1)
            for c in present.tolist():
                counts = f"total: {total[c]:,}\tcorrect: {correct[c]:,}\tacc: {recall[c]:.1f}%"
                print(f"* class: {c} ({self.names[c]})\t{counts}")
            results["perclass_accuracy"] = float(recall[present].mean())
            print(f"* average: {results['perclass_accuracy']:.1f}%")
        if self.cfg.TEST.COMPUTE_CMAT:
            matrix = np.bincount(truth * count + guess, minlength=count**2).reshape(count, count)
            torch.save(matrix / total.clip(1)[:, None], buffer := io.BytesIO())
            write(Path(self.cfg.OUTPUT_DIR, "cmat.pt"), buffer.getvalue())
        return results


class TrainerX:
    """Dassl's order of construction. The loop itself is `atprompt.engine.trainer.Trainer`'s on both hosts."""

    lab2cname: dict[int, str]

    def __init__(self, cfg: CfgNode) -> None:
        one_of("evaluator on the built-in host", cfg.TEST.EVALUATOR, ["Classification"])
        self._models: dict[str, nn.Module] = {}
        self.start_epoch = self.epoch = 0
        self.max_epoch, self.output_dir, self.cfg = cfg.OPTIM.MAX_EPOCH, cfg.OUTPUT_DIR, cfg
        self.build_data_loader()
        self.build_model()
        self.evaluator = Classification(cfg, self.lab2cname)
        self.best_result = -np.inf

    def build_data_loader(self) -> None:
        raise NotImplementedError

    def build_model(self) -> None:
        raise NotImplementedError

    def register_model(self, name: str, model: nn.Module) -> None:
        self._models[name] = model
