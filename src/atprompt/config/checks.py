"""Refuse settings that are out of range, that contradict each other, or that would change nothing."""

from collections.abc import Mapping

from atprompt.config.layers import MODEL, RECIPE, TYPED
from atprompt.config.options import Option, Settings
from atprompt.errors import require


def check_values(settings: Settings, options: Mapping[str, Option]) -> None:
    for key, option in options.items():
        option.check(key, settings[key])
    scale = settings["INPUT.RRCROP_SCALE"]
    require(len(scale) == 2 and scale[0] <= scale[1], "INPUT.RRCROP_SCALE must be a range such as (0.08, 1.0).")
    require(
        len(settings["INPUT.PIXEL_MEAN"]) == len(settings["INPUT.PIXEL_STD"]) == 3,
        "INPUT.PIXEL_MEAN and PIXEL_STD take three numbers each.",
    )
    require(
        settings["DATASET.NUM_SHOTS"] != 0, "DATASET.NUM_SHOTS is 0. Use -1 for all images, or a zero-shot trainer."
    )
    require("{}" in settings["DATASET.TEMPLATE"], "DATASET.TEMPLATE needs {} where the class name goes.")
    require(settings["OPTIM.STEPSIZE"], "OPTIM.STEPSIZE is empty. List the epochs, or remove it.")
    require(
        not (settings["TEST.NO_TEST"] and settings["TEST.FINAL_MODEL"] == "best_val"),
        "TEST.FINAL_MODEL best_val needs evaluation. Remove TEST.NO_TEST.",
    )
    require(
        not settings["OPTIM.SGD_NESTEROV"] or (settings["OPTIM.MOMENTUM"] and not settings["OPTIM.SGD_DAMPNING"]),
        "OPTIM.SGD_NESTEROV needs a momentum and no dampening.",
    )


def check_effects(
    settings: Settings,
    options: Mapping[str, Option],
    origins: Mapping[str, str],
    usual: list[Settings],
    recorded: Settings,
) -> None:
    """Refuse every choice that has no effect, all at once.

    Config files tend to list all keys, so there a key passes while it has one of its `usual` values. A typed one never.
    Nor is a key refused at the value that the run's folder has `recorded`, so that a run can always be taken up again.
    """
    problems = []
    for key, option in options.items():
        origin = origins.get(key, RECIPE)
        if origin in (RECIPE, MODEL) or option.needs is None or option.has_effect(settings):
            continue
        if recorded.get(key) == settings[key]:
            continue
        if origin == TYPED or all(values.get(key) != settings[key] for values in usual):
            problems.append(f"{key}, set by {origin}, has no effect {option.needs.otherwise}.")
    require(not problems, " ".join([*problems, "Remove it." if len(problems) == 1 else "Remove them."]))
