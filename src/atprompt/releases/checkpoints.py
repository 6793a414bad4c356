"""Open a release's checkpoint without running anything in it, and recover the prompt that it was trained with."""

import re
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import pick_device
from atprompt.config.tree import convert, flatten
from atprompt.data.dataset import DATASETS
from atprompt.errors import UserError, require
from atprompt.prompts.layout import CONTEXT, Anchor, Layout, Text, Token, context_layout, soft

PHRASE = "a photo of a"
# What a caller may know beside config keys: the class names, and the backbone to assume if the log has none.
CLASSES, USUAL_BACKBONE = "classes", "usual backbone"


def find_release(path: Path, epoch: int | None) -> Path:
    """A release's file: that of `epoch`, else the best by validation, else the last."""
    if path.is_file():
        return path
    name = "model*.pth.tar*" if epoch is None else f"model.pth.tar-{epoch}"
    files = [*path.glob(name), *path.glob(f"*/{name}")]
    require(
        files, f"{path} holds no model{f' of epoch {epoch}' if epoch else ''}. Give a run's folder or a checkpoint."
    )
    require(len({file.parent for file in files}) == 1, f"{path} holds several models. Give the folder of one.")
    return max(files, key=lambda file: ("best" in file.name, int(re.sub(r"\D", "", file.name) or 0)))


class _Inert:
    """Stands in for the optimisers and schedulers that the releases pickle. It runs nothing and keeps nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _plain_dict(*args: Any) -> dict[Any, Any]:
    return OrderedDict()


def _read_state(path: Path) -> tuple[dict[str, Tensor], int]:
    """The file's tensors and epoch, through PyTorch's restricted unpickler, with every foreign name made inert."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [
            (_plain_dict if name == "collections.defaultdict" else type("Inert", (_Inert,), {}), name) for name in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        state = {re.sub(r"^(module\.)?(prompt_learner\.)?", "", k): v.float() for k, v in saved["state_dict"].items()}
        return state, int(saved.get("epoch", 0))
    except Exception as error:  # a foreign file can fail in any way
        raise UserError(f"{path} is damaged, or is no checkpoint of ours or of a release that we read.") from error


def _logged_settings(path: Path) -> dict[str, str]:
    """The config that CoOp's train.py prints at the top of `log.txt`."""
    log = path.parent.parent / "log.txt"
    text = log.read_text(errors="replace") if log.is_file() else ""
    if printed := re.search(r"\*\* Config \*\*\n\*+\n((?:[A-Z_]+:.*\n| .*\n)+)", text):
        with suppress(yaml.YAMLError):
            return flatten(yaml.load(printed[1], yaml.BaseLoader))
    return {}


class Release:
    """A release's checkpoint while it is being translated."""

    def __init__(self, path: Path, known: dict[str, Any]) -> None:
        self.path, self.known, self.logged = path, known, _logged_settings(path)
        self.state, self.epoch = _read_state(path)
        self.settings: dict[str, Any] = {}
        self.assumed: list[str] = []
        self.layout: Layout = []
        self.classes: list[str] = list(known.get(CLASSES, []))
        self.attributes = sum(key.startswith("token_middle") for key in self.state)
        backbone = self.recall("MODEL.BACKBONE.NAME", known.get(USUAL_BACKBONE, "ViT-B/16"))
        self.clip = load_backbone(backbone, pick_device())
        self.tokenizer = self.clip.tokenizer

    def __getitem__(self, key: str) -> Tensor:
        require(key in self.state, f"{self.path} lacks the trained tensor {key}. Use a complete checkpoint.")
        return self.state[key]

    def stack(self, pattern: str, first: int = 0) -> list[Tensor]:
        """The tensors whose keys are `pattern` with `{}` counting up from `first`."""
        regex = re.escape(pattern).replace(r"\{\}", r"(\d+)")
        last = max((int(found[1]) for key in self.state if (found := re.fullmatch(regex, key))), default=first - 1)
        return [self[pattern.format(j)] for j in range(first, last + 1)]

    def join(self, tensors: list[Tensor]) -> Tensor:
        shapes = {tuple(tensor.shape) for tensor in tensors}
        require(len(shapes) == 1, f"{self.path} has per-block tensors of unequal shapes: {sorted(shapes)}.")
        return torch.stack(tensors)

    def recall(self, key: str, usual: Any) -> Any:
        """A setting that the file omits: the caller's, else the log's, else the paper's."""
        if key not in self.known and key not in self.logged:
            self.assumed.append(f"{key} {usual}")
        self.settings[key] = convert(key, self.known.get(key, self.logged.get(key, usual)), usual)
        return self.settings[key]

    def prompt(
        self, group: str, key: str = "ctx", length: str = "N_CTX", init: str = "CTX_INIT", movable: bool = False
    ) -> dict[str, Tensor]:
        """The soft tokens. Also recovers the layout and class names from the stored word embeddings.

        Args:
            group, length, init: The trainer's group of keys, and its keys for the class soft tokens.
            key: The release's name for those tokens.
            movable: Whether the release could put the class name elsewhere than at the end.
        """
        blocks = {f"att{k}": self[f"ctx_att{k}"] for k in range(1, self.attributes + 1)} | {CONTEXT: self[key]}
        for name, block in blocks.items():
            require(block.ndim in (2, 3), f"{self.path} has a misshapen tensor for {name}: {tuple(block.shape)}.")
        lengths = {name: block.shape[-2] for name, block in blocks.items()}
        self.suffixes = [row[: row.index(self.tokenizer.end[0])] for row in self._tokens("token_suffix")]
        if self.suffixes:  # before them stand the start of text, the soft blocks, and a word after all but the last
            used = sum(lengths.values()) + len(lengths) + self["token_suffix"].shape[1]
            require(used == self.tokenizer.length, f"{self.path} has soft tokens that do not fit its prompt.")

        position_key, init_key = f"TRAINER.{group}.CLASS_TOKEN_POSITION", f"TRAINER.{group}.{init}"
        position = self.recall(position_key, "end") if movable and not self.attributes else "end"
        self.settings |= {f"TRAINER.{group}.{length}": lengths[CONTEXT], position_key: position}
        if self.attributes:
            self.layout = self._anchored_layout(lengths)
        else:
            phrase = self.known.get(init_key, self.logged.get(init_key, PHRASE))
            rest = " ".join(phrase.replace("_", " ").split()[lengths[CONTEXT] :])
            self.layout = context_layout(lengths[CONTEXT], position, rest if rest and self._take(rest) else "")
        self.classes = self.classes or [_class_name(self.tokenizer.decode(suffix)) for suffix in self.suffixes]
        return {f"prompt.blocks.{name}": block for name, block in blocks.items()}

    def _anchored_layout(self, lengths: dict[str, int]) -> Layout:
        layout: Layout = []
        for k in range(1, self.attributes + 1):
            token = self._tokens(f"token_middle{k}")[0][0]
            word = self.tokenizer.decode([token])
            layout += [
                *soft(f"att{k}", lengths[f"att{k}"]),
                Anchor(word) if self.tokenizer(word) == (token,) else Token(token),
            ]
        layout += soft(CONTEXT, lengths[CONTEXT])
        while self._take("X"):  # placeholders, left behind by attributes of several tokens
            layout.append(Token(*self.tokenizer("X")))
        self.settings |= {"TRAINER.ATPROMPT.N_ATT": lengths["att1"], "TRAINER.ATPROMPT.PLACEMENT": "release"}
        if not any(isinstance(segment, Token) for segment in layout):  # otherwise the file has lost the whole words
            self.settings["TRAINER.ATPROMPT.ATTRIBUTES"] = [s.word for s in layout if isinstance(s, Anchor)]
        return [*layout, Text("{}.")]

    def _take(self, words: str) -> bool:
        """Remove `words` from the front of the classes' suffixes, if all have them before a name."""
        tokens = list(self.tokenizer(words))
        found = bool(self.suffixes) and all(s[: len(tokens)] == tokens and s[len(tokens) + 1 :] for s in self.suffixes)
        if found:
            self.suffixes = [suffix[len(tokens) :] for suffix in self.suffixes]
        return found

    def _tokens(self, key: str) -> list[list[int]]:
        """The vocabulary entries whose embeddings a buffer (classes, tokens, width) holds."""
        if key not in self.state:
            return []
        text, stored = self.clip.text, self.state[key]
        mismatch = f"{self.path} was not trained on {self.clip.name}. Give the backbone that it was trained on."
        require(stored.shape[-1] == text.width, mismatch)
        distinct, which = stored.flatten(0, 1).unique(dim=0, return_inverse=True)
        nearest = text.nearest_tokens(distinct)[1][:, 0]
        require(torch.allclose(text.embed(nearest.tolist()), distinct, rtol=0.01, atol=1e-4), mismatch)
        return nearest[which].view(stored.shape[:2]).tolist()

    def logged_classes(self) -> list[str]:
        """The class names of the dataset that the log names, if it is at hand."""
        with suppress(UserError, KeyError):
            dataset = DATASETS[self.logged["DATASET.NAME"]]
            return dataset.names(self.logged["DATASET.ROOT"], self.logged.get("DATASET.SUBSAMPLE_CLASSES", "all"))
        return []


def _class_name(decoded: str) -> str:
    name = decoded.removesuffix(".").strip()
    return re.sub(r"(?<=\d) (?=\d)| (?=[-/'] )|(?<= [-/']) ", "", name)  # undo spaces that change no token
