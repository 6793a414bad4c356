"""The options that all trainers share: Dassl's keys, with defaults that suit these methods, and a few of our own."""

from atprompt.config.options import Condition, Option, never, with_value
from atprompt.config.tree import AUTO

PROTOCOLS = ["base2new", "transfer", "fewshot"]
BACKBONE = "MODEL.BACKBONE.NAME"
IF_CHANGED = "TRAIN.IF_CHANGED"
INIT_WEIGHTS = "MODEL.INIT_WEIGHTS"

_SGD = with_value("OPTIM.NAME", "sgd")
_ADAM = with_value("OPTIM.NAME", "adam", "amsgrad", "adamw")
_STEPPED = with_value("OPTIM.LR_SCHEDULER", "single_step", "multi_step")
_DECAYING = Condition(
    lambda s: _STEPPED.holds(s) and max(s["OPTIM.STEPSIZE"], default=0) > 0, f"{_STEPPED.otherwise}, with a STEPSIZE"
)
_WARMING = Condition(lambda s: s["OPTIM.WARMUP_EPOCH"] > 0, "unless OPTIM.WARMUP_EPOCH is above 0")
_CROPPING = Condition(lambda s: "random_resized_crop" in s["INPUT.TRANSFORMS"], "without random_resized_crop")
_NORMALISING = Condition(lambda s: "normalize" in s["INPUT.TRANSFORMS"], "without the transform normalize")


def _warming(kind: str) -> Condition:
    return Condition(
        lambda s: _WARMING.holds(s) and s["OPTIM.WARMUP_TYPE"] == kind, f"{_WARMING.otherwise} and WARMUP_TYPE {kind}"
    )


SHARED = {
    "SEED": Option(
        -1, "draws the shots, the crops and the start; without one, one is drawn and recorded", at_most=2**32 - 1
    ),
    "OUTPUT_DIR": Option("./output", "the run's folder"),
    "RESUME": Option("", "another run's folder, from whose checkpoint to go on"),
    "USE_CUDA": Option(True, "with several GPUs visible, a run uses the first"),
    "VERBOSE": Option(True, "write the config into the log"),
    "TRAINER.NAME": Option("", "as --trainer"),
    "TRAINER.PROTOCOL": Option(
        AUTO,
        "picks the recipe: base2new for half of the classes, transfer for all of ImageNet at 16 shots, else fewshot",
        PROTOCOLS,
    ),
    BACKBONE: Option(AUTO, "as --backbone"),
    INIT_WEIGHTS: Option("", "a saved model or a release's checkpoint, from which training starts"),
    "DATASET.NAME": Option("", "the dataset's class, such as EuroSAT"),
    "DATASET.ROOT": Option("", "as --root"),
    "DATASET.NUM_SHOTS": Option(-1, "training images a class; -1 for all", at_least=-1),
    "DATASET.SUBSAMPLE_CLASSES": Option(AUTO, "the first half of the classes is base", ["all", "base", "new"]),
    "DATASET.TEMPLATE": Option(AUTO, "the zero-shot sentence, with {} for the class name"),
    "DATASET.HOLD_OUT": Option(
        True, "whether your own images, if they have no test split, give up a fifth to make one"
    ),
    "DATASET.TITLE": Option("", "what reports call your own images; by default, their folder's or table's name"),
    "DATASET.LABEL_COLUMN": Option("", "the column of labels, in a table of your own images"),
    "DATASET.PATH_COLUMN": Option("", "the column of images, in such a table"),
    "DATASET.IMAGE_ROOT": Option("", "the folder that a table's paths start from"),
    "DATASET.CLASS_NAMES": Option("", "a file that names your own numbered classes"),
    "DATALOADER.NUM_WORKERS": Option(-1, "threads that decode images", at_least=0),
    "DATALOADER.TRAIN_X.BATCH_SIZE": Option(-1, "images in a step", above=0),
    "DATALOADER.TRAIN_X.SAMPLER": Option("RandomSampler", "any other needs Dassl"),
    "DATALOADER.TEST.BATCH_SIZE": Option(100, "images scored at once", above=0),
    "DATALOADER.TEST.SAMPLER": Option("SequentialSampler", "any other needs Dassl"),
    "INPUT.SIZE": Option((-1, -1), "the backbone's; any other is refused"),
    "INPUT.INTERPOLATION": Option(AUTO, "by default the backbone's", ["bicubic", "bilinear", "nearest"]),
    "INPUT.TRANSFORMS": Option((AUTO,), "random_resized_crop, random_flip and normalize; any other needs Dassl"),
    "INPUT.RRCROP_SCALE": Option(
        (-1.0, -1.0), "the least and most of the area in a crop", above=0, at_most=1, needs=_CROPPING
    ),
    "INPUT.PIXEL_MEAN": Option([-1.0] * 3, "by default the backbone's", needs=_NORMALISING),
    "INPUT.PIXEL_STD": Option([-1.0] * 3, "by default the backbone's", above=0, needs=_NORMALISING),
    "OPTIM.NAME": Option("sgd", "the optimiser", ["sgd", "adam", "amsgrad", "adamw"]),
    "OPTIM.LR": Option(-1.0, "the learning rate", at_least=0),
    "OPTIM.MAX_EPOCH": Option(-1, "epochs", at_least=0),
    "OPTIM.WEIGHT_DECAY": Option(5e-4, "the weight decay of every trained tensor", at_least=0),
    "OPTIM.MOMENTUM": Option(0.9, "", at_least=0, needs=_SGD),
    "OPTIM.SGD_DAMPNING": Option(0, "Dassl's spelling", at_least=0, needs=_SGD),
    "OPTIM.SGD_NESTEROV": Option(False, "", needs=_SGD),
    "OPTIM.ADAM_BETA1": Option(0.9, "", at_least=0, at_most=1, needs=_ADAM),
    "OPTIM.ADAM_BETA2": Option(0.999, "", at_least=0, at_most=1, needs=_ADAM),
    "OPTIM.LR_SCHEDULER": Option(
        "cosine", "the rate is fixed within an epoch", ["cosine", "single_step", "multi_step"]
    ),
    "OPTIM.STEPSIZE": Option((-1,), "the epochs between steps, or at which to step", needs=_STEPPED),
    "OPTIM.GAMMA": Option(0.1, "the rate's factor at each step", above=0, needs=_DECAYING),
    "OPTIM.WARMUP_EPOCH": Option(1, "epochs of warm-up"),
    "OPTIM.WARMUP_TYPE": Option("constant", "", ["constant", "linear"], needs=_WARMING),
    "OPTIM.WARMUP_CONS_LR": Option(1e-5, "the rate of a constant warm-up", at_least=0, needs=_warming("constant")),
    "OPTIM.WARMUP_MIN_LR": Option(1e-5, "the first rate of a linear warm-up", at_least=0, needs=_warming("linear")),
    "OPTIM.WARMUP_RECOUNT": Option(True, "start the schedule afresh after the warm-up", needs=_WARMING),
    "TRAIN.PRINT_FREQ": Option(100, "steps between lines of the log", above=0),
    "TRAIN.CHECKPOINT_FREQ": Option(0, "keep the model of every such number of epochs", at_least=0),
    IF_CHANGED: Option("refuse", "as --retrain and --keep-results", ["refuse", "retrain", "keep"]),
    "TEST.SPLIT": Option("test", "what the final model is tested on", ["test", "val"]),
    "TEST.FINAL_MODEL": Option(
        "last_step", "best_val is refused where validation images are test images", ["last_step", "best_val"]
    ),
    "TEST.NO_TEST": Option(False, "only train"),
    "TEST.EVALUATOR": Option("Classification", "any other needs Dassl"),
    "TEST.PER_CLASS_RESULT": Option(False, "log each class's accuracy"),
    "TEST.COMPUTE_CMAT": Option(False, "write the confusion matrix to cmat.pt"),
}

# Those of every trainer with attributes.
ATTRIBUTES = "TRAINER.ATPROMPT.ATTRIBUTES"
ATTRIBUTES_FROM = "TRAINER.ATPROMPT.ATTRIBUTES_FROM"
ANCHORING = {
    ATTRIBUTES: Option([AUTO], "any number of words, of any length, in order"),
    ATTRIBUTES_FROM: Option("", "a search's output folder, in place of ATTRIBUTES"),
    "TRAINER.ATPROMPT.N_ATT": Option(
        -1, "soft tokens before each attribute; by default as many as before the class", above=0
    ),
    "TRAINER.ATPROMPT.PLACEMENT": Option(
        AUTO,
        "where the attributes stand; release repeats the faults of ATPrompt's code",
        ["interval", "adjacent_front", "adjacent_middle", "adjacent_end", "separate", "release"],
    ),
    "TRAINER.ATPROMPT.DROP": Option(
        AUTO,
        "deep prompts also replace the attributes' soft tokens (partial), and reset their words (full)",
        ["none", "partial", "full"],
    ),
    "TRAINER.ATPROMPT.WORDS": Option(True, "False gives the matched control: the same soft tokens without the words"),
}

# The keys of Dassl's own transforms, by their first word.
_TRANSFORM_KEYS = {
    "CROP": "random_crop",
    "CUTOUT": "cutout",
    "GN": "gaussian_noise",
    "RANDAUGMENT": "randaugment",
    "COLORJITTER": "colorjitter",
    "RGS": "randomgrayscale",
    "GB": "gaussian_blur",
}


def hosts_option(key: str, default: object, hosts_dataset: bool) -> Option:
    """For a key of the host's that SHARED lacks. Only Dassl's own transforms, samplers and datasets read any."""
    group, _, name = key.rpartition(".")
    transform = _TRANSFORM_KEYS.get(name.partition("_")[0]) if group == "INPUT" else None
    if transform:
        listed = Condition(lambda s: any(transform in each for each in s["INPUT.TRANSFORMS"]), f"without {transform}")
        return Option(default, needs=listed)
    if group == "DATALOADER.TRAIN_X":
        sampled = Condition(lambda s: s[f"{group}.SAMPLER"] != "RandomSampler", "with the usual sampler")
        return Option(default, needs=sampled)
    if group == "DATASET":
        return Option(default, needs=None if hosts_dataset else never("on this dataset, only on Dassl's own"))
    return Option(default, needs=never("on prompt learning"))
