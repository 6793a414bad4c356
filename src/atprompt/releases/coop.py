"""CoOp and CoCoOp (KaiyangZhou/CoOp), of which every other release is a fork."""

from functools import partial

from atprompt.releases.draft import Draft, ReleasedTrainer

PHRASE = "a photo of a"
DEFAULTS = {"TRAINER.COOP.N_CTX": 16, "TRAINER.COOP.CTX_INIT": ""}
COCOOP_DEFAULTS = {"TRAINER.COCOOP.N_CTX": 16, "TRAINER.COCOOP.CTX_INIT": ""}

# KgCoOp's fork turns CTX_INIT into a switch. For CoOp and CoCoOp, it stands for a phrase that depends on the dataset.
# These are the datasets whose phrase is whole words.
SWITCHED_PHRASES = {
    **dict.fromkeys(["Caltech101", "StanfordCars", "SUN397"], PHRASE),
    **dict.fromkeys(["ImageNet", "ImageNetV2", "ImageNetSketch", "ImageNetA", "ImageNetR"], PHRASE),
    "DescribableTextures": "a texture of",
    "EuroSAT": "a centered satellite photo of",
    "UCF101": "a photo of a person doing",
}
FORKS_WITH_OTHER_TEMPLATE = {"OxfordFlowers": "ATPrompt and KgCoOp", "OxfordPets": "KgCoOp", "Food101": "KgCoOp"}


def read_phrase_switch(draft: Draft, group: str) -> None:
    """Replace a CTX_INIT of True or False with the phrase that it stands for."""
    init_key, length_key = f"TRAINER.{group}.CTX_INIT", f"TRAINER.{group}.N_CTX"
    switch = str(draft.settings.get(init_key))
    if switch == "False":
        draft.settings[init_key] = ""
    elif switch == "True" and draft.tests_model:
        draft.drop(init_key)
    elif switch == "True":
        phrase = SWITCHED_PHRASES.get(draft.dataset, "")
        words = len(phrase.split())
        if phrase and draft.get(length_key, words) == words:
            draft.settings[init_key] = phrase
            draft.remarks.append(f"{init_key} True is the phrase {phrase!r}, as in KgCoOp's fork of CoOp.")
        else:
            del draft.settings[init_key]
            draft.refusals.append(
                f"{init_key} True, in KgCoOp's fork of CoOp, pads or cuts the dataset's phrase to fit N_CTX, which "
                f"{draft.trainer} cannot do here. Give a phrase, such as {PHRASE!r}."
            )


def phrase_sets_length(draft: Draft, init_key: str, length_key: str) -> None:
    """A phrase overrides the number of soft tokens."""
    phrase = draft.get(init_key, "").replace("_", " ")
    if phrase not in ("", "auto") and length_key in draft.settings:
        length = draft.get(length_key, -1)
        if length not in (-1, len(phrase.split())):
            del draft.settings[length_key]
            draft.remarks.append(
                f"The phrase {phrase!r} sets the length, as in CoOp, in place of {length_key} {length}."
            )
    if draft.from_release and draft.tests_model:
        draft.drop(init_key)


def context(draft: Draft, group: str = "COOP") -> None:
    """The keys for the soft tokens of CoOp, CoCoOp and the methods built on them."""
    read_phrase_switch(draft, group)
    if draft.from_release and draft.settings.get(f"TRAINER.{group}.CTX_INIT"):
        draft.drop(rf"TRAINER\.{group}\.CSC")  # a phrase is shared by all classes
    phrase_sets_length(draft, f"TRAINER.{group}.CTX_INIT", f"TRAINER.{group}.N_CTX")


def drop_kgcoop_keys(draft: Draft) -> None:
    if draft.from_release:
        draft.drop(r"TRAINER\.COOP\.(W|ALPHA)")


def template(draft: Draft) -> None:
    """A command does not say which fork it is from, and two forks changed some zero-shot sentences."""
    forks = FORKS_WITH_OTHER_TEMPLATE.get(draft.dataset)
    if forks and draft.from_release and "DATASET.TEMPLATE" not in draft.settings:
        draft.remarks.append(
            f"The sentence is CoOp's. It differs in the code of {forks}: set DATASET.TEMPLATE for that."
        )


TRAINERS = {
    "CoOp": ReleasedTrainer("CoOp", "CoOp", ["COOP"], DEFAULTS, [context, drop_kgcoop_keys]),
    "CoCoOp": ReleasedTrainer("CoOp", "CoCoOp", ["COCOOP"], COCOOP_DEFAULTS, [partial(context, group="COCOOP")]),
    "ZeroshotCLIP": ReleasedTrainer("CoOp", "ZeroshotCLIP", [], rules=[template]),
    "ZeroshotCLIP2": ReleasedTrainer("CoOp", "ZeroshotCLIP2", [], rules=[template]),
}
ZERO_SHOT = {"ZeroshotCLIP", "ZeroshotCLIP2"}
