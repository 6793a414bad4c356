"""`atprompt fit`, `predict`, `evaluate` and `export`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from atprompt.cli.common import BACKBONE_HELP, add_pairs
from atprompt.errors import require

if TYPE_CHECKING:
    from atprompt.classifier.classifier import Prediction


def _add_device(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision", choices=["fp16", "fp32"], default="fp16", help="fp32 turns off all reduced precision"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="the output of fit, a run's folder, or a checkpoint of the authors' code")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="any class names (default: the trained ones)")
    parser.add_argument("--classes-file", type=Path, metavar="FILE", help="the same, one name a line")
    parser.add_argument(
        "--backbone", help="where local backbone weights are now, or the backbone of an authors' checkpoint"
    )


def _add_data(parser: ArgumentParser) -> None:
    parser.add_argument("data", help="a folder of labelled images, or a table: CSV, TSV, Excel, JSON Lines or Parquet")
    add = parser.add_argument_group("data that could be read in several ways").add_argument
    add("--label-column", metavar="NAME", help="the header of a table's labels, or their column's number from 1")
    add("--path-column", metavar="NAME", help="the same for its image paths or ids")
    add("--image-root", metavar="DIR", help="the folder of its images (default: the table's own)")
    add("--class-names", metavar="FILE", help="names for labels that are numbers, one a line")


def _classes(args: Namespace, trained: Sequence[str] = ()) -> list[str] | None:
    """The names of --classes or --classes-file. A `trained` name is a class even if a folder shares it."""
    from atprompt.data.folders import is_image
    from atprompt.data.spreadsheets import read_class_list

    require(not (args.classes and args.classes_file), "Give either --classes or --classes-file.")
    if not args.classes:
        return read_class_list(args.classes_file.expanduser()) if args.classes_file else None
    names = [name.strip(",;") for name in args.classes if name.strip(",;")]
    all_folders = all(map(os.path.isdir, names))  # as when the command is run among the class folders
    for name in names:
        require(len(names) > 1 or "," not in name, f"Separate classes with spaces: --classes {name.replace(',', ' ')}")
        if name in trained:
            continue
        require(not is_image(name), f"{name} is an image, not a class. Put images before --classes.")
        is_list = os.path.isfile(name) or name.lower().endswith((".txt", ".csv", ".tsv", ".json", ".xlsx"))
        require(not is_list, f"{name} is a file, not a class. For a list of names, use --classes-file {name}")
        is_folder = name.endswith(("/", "\\")) or (os.path.isdir(name) and ("/" in name or not all_folders))
        require(
            not is_folder,
            f"{name} is a folder, not a class. Put folders before --classes. If it is a class, use --classes-file.",
        )
    return names


def fit_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_data(parser)
    add("-o", "--output", default="model", metavar="DIR", help="a new folder for the model (default: model)")
    add("--trainer", help="default: ATPBlend, our own")
    add("--backbone", help=BACKBONE_HELP)
    add("--attributes", nargs="+", metavar="WORD", help="attribute words, or 'search' (default: color shape)")
    add("--shots", type=int, metavar="K", help="training images per class (default: all)")
    add("--epochs", type=int, metavar="N")
    add("--template", help="the zero-shot sentence (default: 'a photo of a {}.')")
    add(
        "--no-hold-out",
        dest="hold_out",
        action="store_false",
        help="without a test split, train on every image and test on none",
    )
    add("--seed", type=int, default=1)
    _add_device(parser)
    add_pairs(parser)


def fit(args: Namespace) -> None:
    from atprompt.classifier import fitting
    from atprompt.config.reading import read_pairs

    options = {name: value for name, value in vars(args).items() if value is not None and name != "pairs"}
    if args.attributes:
        options["attributes"] = [word.strip() for words in args.attributes for word in words.split(",") if word.strip()]
    classifier = fitting.fit(**options, settings=read_pairs(args.pairs), verbose=True)
    if classifier.evaluation:
        print(f"{classifier.evaluation}\nConfusion matrix: {Path(args.output, 'confusion.png')}")
    elif args.hold_out:
        print("There are too few images to hold any out, so accuracy was not measured. That takes five in a class.")
    words = f", with the attributes {', '.join(classifier.attributes)}" if classifier.attributes else ""
    print(f"Trained on {classifier.training_images:,} images{words}. Saved {classifier} in {args.output}")


def predict_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("images", nargs="*", metavar="IMAGE", help="files, and folders to search")
    parser.add_argument(
        "-k", "--top-k", type=int, default=3, metavar="K", help="classes to show for each image (default: 3)"
    )
    parser.add_argument("--format", choices=["table", "csv", "jsonl"], default="table")
    _add_device(parser)


def _line(prediction: "Prediction", form: str) -> str:
    from atprompt.formats import csv_line, printable

    image, ranked = str(prediction.image), {name: round(chance, 6) for name, chance in prediction.probabilities.items()}
    if form == "jsonl":
        return json.dumps({"image": image, "label": prediction.label, "probabilities": ranked}) + "\n"
    if form == "csv":
        return csv_line(
            [image.encode(errors="backslashreplace").decode(), *(cell for pair in ranked.items() for cell in pair)]
        )
    return "".join(f"{chance:6.1%} {printable(name):24}  " for name, chance in ranked.items()) + f"{printable(image)}\n"


def predict(args: Namespace) -> int:
    from atprompt.classifier.classifier import load
    from atprompt.formats import csv_line, printable
    from atprompt.images.reading import UnreadableImage

    require(args.images, "Name the images or folders to classify, and put them before --classes.")
    classifier = load(args.model, args.precision, device=args.device, backbone=args.backbone)
    classes = _classes(args, classifier.classes)
    for remark in classifier.naming_remarks(classes):
        print(remark, file=sys.stderr)
    skipped: list[UnreadableImage] = []
    count = 0
    try:
        for count, prediction in enumerate(classifier.stream(args.images, classes, args.top_k, skipped), 1):
            if count == 1 and args.format == "csv":
                ranks = ["", *(f"_{rank}" for rank in range(2, min(args.top_k, len(classifier.names(classes))) + 1))]
                sys.stdout.write(
                    csv_line(["image", *(column + rank for rank in ranks for column in ("label", "probability"))])
                )
            sys.stdout.write(_line(prediction, args.format))
    finally:
        for error in skipped:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
    require(count or skipped, f"There are no images in {', '.join(args.images)}.")
    return int(bool(skipped))


def evaluate_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_data(parser)
    _add_device(parser)


def evaluate(args: Namespace) -> None:
    from atprompt.classifier.classifier import load

    classifier = load(args.model, args.precision, device=args.device, backbone=args.backbone)
    options = {name: getattr(args, name) or "" for name in ("label_column", "path_column", "image_root", "class_names")}
    print(classifier.evaluate(args.data, _classes(args, classifier.classes), **options, verbose=True), end="")


def export_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="NAME.safetensors for class weights, or NAME.onnx",
    )


def export(args: Namespace) -> None:
    from atprompt.classifier.classifier import load
    from atprompt.classifier.export import export_onnx, export_weights

    writers = {".safetensors": export_weights, ".onnx": export_onnx}
    require(args.output.suffix in writers, "End the output's name in .safetensors for class weights, or in .onnx.")
    require(not args.output.exists(), f"{args.output} exists. Choose another name, or remove it.")
    classifier = load(args.model, "fp32", device="cpu", backbone=args.backbone)
    gap = writers[args.output.suffix](classifier, args.output, _classes(args, classifier.classes))
    print(f"Wrote {args.output}. Its logits are within {gap:.1e} of predict's.")
