"""Tables of the config keys, from their declarations: for `atprompt keys`, `--help` and the manual."""

from collections.abc import Mapping

from atprompt.config.options import Option
from atprompt.config.shared import ANCHORING, SHARED
from atprompt.engine.declaration import TRAINERS
from atprompt.formats import Sheet


def key_sheet(title: str, options: Mapping[str, Option]) -> Sheet:
    rows = []
    for key, option in options.items():
        condition = f"no effect {option.needs.otherwise}" if option.needs else ""
        meaning = "; ".join(filter(None, [option.help, condition]))
        rows.append([key, option.describe_default(), option.describe_values(), meaning])
    return Sheet(title, ["Key", "Default", "Values", "Meaning"], rows)


def own_sheet(trainer: str) -> Sheet:
    return key_sheet(f"Keys of {trainer}", TRAINERS[trainer].own_options())


def key_sheets(trainer: str | None = None) -> list[Sheet]:
    """One trainer's keys, or else everyone's. Trainers that share a method share a table."""
    if trainer:
        unread = TRAINERS[trainer].unread_keys()
        return [
            own_sheet(trainer),
            key_sheet("Shared keys", {k: v for k, v in SHARED.items() if not k.startswith(unread)}),
        ]
    names_by_method: dict[type, list[str]] = {}
    for kind in TRAINERS:
        names_by_method.setdefault(kind.method, []).append(kind.__name__)
    sheets = [key_sheet("Shared keys", SHARED), key_sheet("Trainers with attributes", ANCHORING)]
    for names in sorted(names_by_method.values()):
        own = {key: option for key, option in TRAINERS[names[0]].own_options().items() if key not in ANCHORING}
        sheets.append(key_sheet(", ".join(names), own))
    return sheets
