"""Translate a command line, which may be a release's, into our trainer and settings."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from atprompt.config.tree import convert, is_auto
from atprompt.errors import UserError, unknown
from atprompt.releases import aapl, atprompt, coop, dassl, dept, kgcoop, maple, promptkd, promptsrc
from atprompt.releases.draft import Draft, ReleasedTrainer

Settings = Mapping[str, Any]

TRAINERS = {
    name: trainer
    for release in (coop, kgcoop, maple, promptsrc, promptkd, dept, aapl, atprompt)
    for name, trainer in release.TRAINERS.items()
}
LACKING = kgcoop.LACKING | maple.LACKING | dept.LACKING | atprompt.LACKING  # trainers, and the method of each
# The groups under TRAINER that some release declares.
GROUPS = {group for trainer in TRAINERS.values() for group in trainer.groups} | {"IVLP", "VPT", "ANCHOROPT"}
# Keys outside those groups, which only one release's trainer reads.
LOOSE_KEYS = r"LOSS\..*|OPTIM\.LR_EXP|TRAINER\.(MODAL|NAMES_TO_UPDATE)"


@dataclass(frozen=True)
class Command:
    """What `atprompt train` was given: flat settings as they were written, from the weakest to the strongest."""

    dataset_file: Settings = field(default_factory=dict)
    method_file: Settings = field(default_factory=dict)
    flags: Settings = field(default_factory=dict)
    pairs: Settings = field(default_factory=dict)
    tests_model: bool = False  # --eval-only with --model-dir
    release_defaults: bool | None = None  # --defaults; None lets the method file decide


@dataclass(frozen=True)
class Translation:
    settings: dict[str, Any]  # ours, for `merge`, with our TRAINER.NAME
    remarks: list[str]  # lines for the log
    from_release: bool  # whether the trainer's name or the method file is a release's
    second_test: dict[str, Any]  # settings that differ in a test that follows training; empty if none does


def translate(command: Command, our_defaults: Settings, our_trainers: Collection[str]) -> Translation:
    """Say in our settings what `command` means.

    Args:
        command: the command, in our names, a release's, or both.
        our_defaults: every key of ours, with its default.
        our_trainers: the names of the registered trainers.

    Raises:
        UserError: with every setting that cannot be honoured.
    """
    method_file = _typed(command.method_file, our_defaults)
    files = [_chosen(_typed(command.dataset_file, our_defaults), our_defaults), _chosen(method_file, our_defaults)]
    given = _in_order([*files, command.flags, command.pairs])
    name = str(given.get("TRAINER.NAME", ""))
    released = _find(name, our_trainers)

    release_defaults = command.release_defaults
    if release_defaults is None:
        release_defaults = dassl.is_release_file(method_file)
    settings = dict(given)
    if release_defaults:
        method_defaults = released.defaults if released and not command.tests_model else {}
        settings = _in_order([dassl.DEFAULTS, method_defaults, given])
    trainer = released.ours if released else name
    draft = Draft(trainer, settings, command.tests_model, release_defaults or trainer != name, release_defaults)

    for rule in released.rules if released else []:
        rule(draft)
    if draft.from_release:
        _drop_unread(draft, released)
    _check_keys(draft, our_defaults)
    _refuse(draft)

    if name:
        draft.settings["TRAINER.NAME"] = draft.trainer
    remarks = [*_reading(command, draft, name, released), *draft.remarks]
    unread = [key for key in given if key in draft.unread]
    if unread:
        remarks.append(f"Left out, as the release makes no use of them in this run: {', '.join(unread)}.")
    return Translation(draft.settings, remarks, draft.from_release, draft.second_test)


def _find(name: str, our_trainers: Collection[str]) -> ReleasedTrainer | None:
    """What a trainer's name means in a release. None for any other trainer, which gets only Dassl's rules."""
    if name in LACKING and name not in our_trainers:
        choices = ", ".join(sorted(our_trainers))
        raise UserError(f"atprompt lacks the trainer {name} ({LACKING[name]}). Choose from: {choices}.")
    if name in TRAINERS:
        is_users_own = name in our_trainers and TRAINERS[name].ours != name
        return None if is_users_own else TRAINERS[name]
    host = TRAINERS.get(name.removeprefix("ATP"))
    return atprompt.anchored(host) if host and f"ATP{host.ours}" == name else None


def _typed(file: Settings, our_defaults: Settings) -> dict[str, Any]:
    """A file's values in the types of our keys. A value that does not fit is left for a rule to read or refuse."""
    typed = dict(file)
    for key in file.keys() & our_defaults.keys():
        with suppress(UserError):
            typed[key] = convert(key, file[key], our_defaults[key])
    return typed


def _chosen(file: Settings, our_defaults: Settings) -> dict[str, Any]:
    """A file without its automatic values, which leave what an earlier file chose."""
    return {key: value for key, value in file.items() if not (is_auto(value) and is_auto(our_defaults.get(key)))}


def _in_order(layers: list[Settings]) -> dict[str, Any]:
    """The layers as one, with keys in the order in which they were last set."""
    settings: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            settings.pop(key, None)
            settings[key] = value
    return settings


def _drop_unread(draft: Draft, released: ReleasedTrainer | None) -> None:
    if released:
        others = GROUPS - set(released.groups)
        draft.drop(rf"TRAINER\.({'|'.join(others)})\..*")
        draft.drop(LOOSE_KEYS)
    trains = not draft.tests_model and draft.trainer not in coop.ZERO_SHOT
    dassl.drop_unread(draft, trains)
    dassl.keep_last_epoch(draft)
    if draft.get("DATASET.NUM_SHOTS", -1) == 0:  # the releases' datasets draw shots only from 1 up
        draft.settings["DATASET.NUM_SHOTS"] = -1


def _check_keys(draft: Draft, our_defaults: Settings) -> None:
    """Refuse what is left that is not a key of ours, or not of its type."""
    for key in draft.settings:
        if key in our_defaults:
            draft.get(key, our_defaults[key])
        elif key == atprompt.SWITCH:
            draft.refusals.append(f"{key} has no effect on {draft.trainer}. Use a trainer whose name starts with ATP.")
        else:
            draft.refusals.append(str(unknown("config key", key, our_defaults)))


def _refuse(draft: Draft) -> None:
    causes = list(dict.fromkeys(draft.refusals))
    if len(causes) > 1:
        raise UserError("\n  ".join([f"{len(causes)} settings cannot be honoured:", *causes]))
    if causes:
        raise UserError(causes[0])


def _reading(command: Command, draft: Draft, name: str, released: ReleasedTrainer | None) -> list[str]:
    """The lines that say how the command was read."""
    lines = []
    if draft.trainer != name:
        lines.append(f"The trainer {name} runs as {draft.trainer}.")
    if draft.release_defaults:
        owner = f"{released.release}'s release" if released else "Dassl"
        lines.append(f"Keys left out take the defaults of {owner}. For ours, add --defaults ours.")
    elif command.method_file or draft.from_release:
        lines.append("Keys left out take our settings for this dataset. For a release's, add --defaults release.")
    return lines
