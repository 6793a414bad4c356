"""ATPrompt (zhengli97/ATPrompt)."""

from dataclasses import replace
from functools import partial

from atprompt.releases import coop, dept, maple
from atprompt.releases.draft import Draft, ReleasedTrainer, Rule

GROUP = "TRAINER.ATPROMPT"
SWITCH, WORDS, LENGTH = f"{GROUP}.USE_ATPROMPT", f"{GROUP}.ATTRIBUTES", f"{GROUP}.N_ATT"
SLOTS = (1, 2, 3)  # the release numbers its attributes, and has keys for three
SEARCH_SLOTS = (1, 2, 3, 4, 5)
DEFAULT_LENGTH = 4
# How many attributes the release gives a dataset, where that is not two.
COUNTS = {"StanfordCars": 1, "SUN397": 1, "EuroSAT": 1, "UCF101": 1, "OxfordFlowers": 3, "DescribableTextures": 3}
LACKING = {f"{host}_AnchorOPT": "AnchorOPT" for host in ("CoOp", "CoCoOp", "MaPLe", "DePT")}
LACKING["CoOp_Pretrain_Anchor"] = "AnchorOPT"


def attributes(draft: Draft) -> None:
    """The numbered keys become one list of words and one length."""
    words = _words(draft)
    if words:
        draft.settings[WORDS] = words
    count = len(draft.get(WORDS, [""])) if WORDS in draft.settings else COUNTS.get(draft.dataset, 2)
    _length(draft, count)
    if not draft.from_release:
        return
    if draft.tests_model:
        draft.remarks.append("The attributes are the model's own. The release takes those of the tested dataset.")
    elif words:
        draft.remarks.append(f"The attributes are {', '.join(words)}. The release overwrites them with the dataset's.")
    elif draft.dataset == "OxfordPets" and draft.settings.get(f"{GROUP}.PLACEMENT") != "release":
        draft.remarks.append(
            f"Attributes are whole words. The release cuts 'playfulness' short and loses 'energy', as does "
            f"{GROUP}.PLACEMENT release."
        )


def _words(draft: Draft) -> list[str]:
    """The words of ATT1_TEXT and its like, as far as ATT_NUM counts them."""
    texts = [draft.take(f"{GROUP}.ATT{slot}_TEXT", "none") for slot in SLOTS]
    named = [slot for slot, text in zip(SLOTS, texts) if text != "none"]
    count = draft.take(f"{GROUP}.ATT_NUM", 0)
    if not named and count in (0, COUNTS.get(draft.dataset, 2)):
        return []
    count = count or named[-1]
    if count not in SLOTS or "none" in texts[:count]:
        draft.refusals.append(f"{count} attributes need a word each, from ATT1_TEXT on. Or list them all in {WORDS}.")
        return []
    if WORDS in draft.settings:
        draft.refusals.append(f"Both {WORDS} and ATT1_TEXT name the attributes. Remove one.")
    return texts[:count]


def _length(draft: Draft, count: int) -> None:
    """The one length that N_ATT1 and its like give the first `count` attributes."""
    keys = [f"{GROUP}.N_ATT{slot}" for slot in SLOTS[:count]]
    if LENGTH not in draft.settings:
        lengths = {key: draft.take(key, DEFAULT_LENGTH) for key in keys if key in draft.settings}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{key} is {length}" for key, length in lengths.items())
            draft.refusals.append(f"All attributes have one length here, but {listed}. Make them equal.")
        elif lengths:
            (draft.settings[LENGTH],) = set(lengths.values())
    draft.drop(rf"{GROUP}\.N_ATT[123]")


def misplaced_keys(draft: Draft) -> None:
    """One of the release's scripts has these keys in CoOp's group, where the release itself rejects them."""
    names = ["USE_ATPROMPT", *(f"N_ATT{slot}" for slot in SLOTS)]
    misplaced = [name for name in names if f"TRAINER.COOP.{name}" in draft.settings]
    for name in misplaced:
        draft.settings[f"{GROUP}.{name}"] = draft.settings.pop(f"TRAINER.COOP.{name}")
    if misplaced:
        draft.remarks.append(f"{', '.join(misplaced)} under TRAINER.COOP are read as keys of {GROUP}.")


def random_start(draft: Draft, group: str) -> None:
    """The release's ATPrompt trainers never start from a phrase, though their config files name one."""
    draft.drop(rf"TRAINER\.{group}\.CTX_INIT")
    if not draft.tests_model:
        draft.settings[f"TRAINER.{group}.CTX_INIT"] = ""
    if draft.settings.get(f"TRAINER.{group}.CLASS_TOKEN_POSITION", "end") not in ("end", "auto"):
        draft.remarks.append("CLASS_TOKEN_POSITION takes effect. The release always puts the class name last.")


def switch(draft: Draft) -> None:
    """Without USE_ATPROMPT, the release's ATPrompt trainers are their hosts."""
    if draft.take(SWITCH, not draft.release_defaults):
        attributes(draft)
        return
    draft.trainer = draft.trainer.removeprefix("ATP")
    draft.drop(rf"{GROUP}\..*")
    draft.remarks.append(f"{SWITCH} is off, so this is {draft.trainer} without attributes, as in the release.")


def deep_prompt_position(draft: Draft) -> None:
    length = draft.get("TRAINER.MAPLE.N_CTX", -1)
    is_released_layout = draft.settings.get(f"{GROUP}.PLACEMENT") == "release"
    if length > 0 and draft.get(LENGTH, length) != length and not is_released_layout:
        draft.remarks.append(
            f"Deep prompts replace the class soft tokens. When N_ATT1 differs from N_CTX, the release misplaces them, "
            f"as does {GROUP}.PLACEMENT release."
        )


def search(draft: Draft) -> None:
    """The release's search keeps its keys in CoOp's group."""
    for theirs, ours in {"N_CTX": "N_CTX", "N_ATT1": "N_ATT", "PREC": "PREC"}.items():
        draft.rename(f"TRAINER.COOP.{theirs}", f"TRAINER.SEARCH.{ours}")
    texts = [draft.take(f"TRAINER.COOP.ATT{slot}_TEXT", "none") for slot in SEARCH_SLOTS]
    bases = [text for text in texts if text != "none"]
    if bases:
        draft.settings.setdefault("TRAINER.SEARCH.BASES", bases)
    draft.allow_only("TRAINER.COOP.CLASS_TOKEN_POSITION", "end")
    draft.drop(r"TRAINER\.COOP\.(N_ATT[2-5]|STD_ATT[1-5]|CSC|CTX_INIT)")
    draft.remarks.append(
        "The search tries every subset of the bases, from equal weights, on the whole validation set. The release "
        "tries those of three words or more, from random weights, on the first 100 images."
    )


def our_name(draft: Draft) -> None:
    """Under one of our own ATP names, the attributes are always on."""
    draft.allow_only(SWITCH, True)
    attributes(draft)


def anchored(host: ReleasedTrainer) -> ReleasedTrainer:
    """What our name ATP<host> means beside a release's file or keys."""
    return replace(host, ours=f"ATP{host.ours}", groups=[*host.groups, "ATPROMPT"], rules=[*host.rules, our_name])


def _released(host: ReleasedTrainer) -> ReleasedTrainer:
    """The release's <host>_ATP."""
    defaults = {**host.defaults, **{f"{GROUP}.N_ATT{slot}": DEFAULT_LENGTH for slot in SLOTS}}
    start = partial(random_start, group=host.groups[0])
    rules: list[Rule] = [misplaced_keys, start, *host.rules, switch, deep_prompt_position]
    return replace(anchored(host), release="ATPrompt", defaults=defaults, rules=rules)


# Unlike DePT's own release, this one trains the head at the prompt's rate.
DEPT = ReleasedTrainer("ATPrompt", "DePT", dept.GROUPS, dept.DEFAULTS | {dept.LR_MULT: 1.0}, dept.RULES)
SEARCH_DEFAULTS = {"DATASET.SUBSAMPLE_CLASSES": "base", "TRAINER.COOP.N_CTX": 16, "TRAINER.COOP.PREC": "fp32"}

TRAINERS = {
    "DePT": DEPT,
    "CoOp_ATP": _released(coop.TRAINERS["CoOp"]),
    "CoCoOp_ATP": _released(coop.TRAINERS["CoCoOp"]),
    "MaPLe_ATP": _released(maple.TRAINERS["MaPLe"]),
    "DePT_ATP": _released(DEPT),
    "AttributeCompute": ReleasedTrainer("ATPrompt", "AttributeSearch", ["COOP", "SEARCH"], SEARCH_DEFAULTS, [search]),
}
