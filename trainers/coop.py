"""CoOp (Zhou et al., 2022): learn the words before the class name. ATPCoOp anchors them with attributes."""

from yacs.config import CfgNode

from atprompt.config.options import Option
from atprompt.config.tree import is_auto
from atprompt.engine.method import CONTEXT_KEYS, Method
from atprompt.engine.trainer import Trainer
from atprompt.errors import require


class Context(Method):
    keys = {"COOP": CONTEXT_KEYS | {"CSC": Option(False, "class-specific context, which cannot score new classes")}}

    def build(self) -> None:
        require(not (self.options.CSC and self.options.CTX_INIT), "TRAINER.COOP.CSC starts at random. Remove CTX_INIT.")
        self.prompt = self.make_prompt(specific=self.options.CSC)


class CoOp(Trainer):
    method = Context
    replayable = True

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        if cfg.TRAINER.COOP.CSC and is_auto(cfg.TRAINER.COOP.CTX_INIT):
            cfg.TRAINER.COOP.CTX_INIT = ""


class ATPCoOp(CoOp):
    anchored = True
    replayable = True
