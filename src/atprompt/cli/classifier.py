"""`atprompt fit`, `predict`, `evaluate` and `export`."""

import inspect
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from atprompt.cli.common import BACKBONE_HELP, add_pairs
from atprompt.errors import require

if TYPE_CHECKING:
    from atprompt.classifier.classifier import Prediction


TRAINING_PRECISIONS = ["fp16", "fp32"]
PRECISIONS = [*TRAINING_PRECISIONS, "int8"]  # for using a model
TO_LABEL = 100  # images


def _add_device(parser: ArgumentParser, precisions: list[str]) -> None:
    parser.add_argument("--precision", choices=precisions, default="fp16", help="fp32 turns off all reduced precision")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", help="the output of fit, a run's folder, a checkpoint of the authors' code, or a backbone's name"
    )
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="any class names (default: the trained ones)")
    parser.add_argument("--classes-file", type=Path, metavar="FILE", help="the same, one name a line")
    parser.add_argument(
        "--backbone", help="where local backbone weights are now, or the backbone of an authors' checkpoint"
    )


def _add_data(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="+",
        help="a folder of labelled images, or a table: CSV, TSV, Excel, JSON Lines or Parquet; several are joined",
    )
    add = parser.add_argument_group("data that could be read in several ways").add_argument
    add("--label-column", metavar="NAME", help="the header of a table's labels, or their column's number from 1")
    add("--path-column", metavar="NAME", help="the same for its image paths or ids")
    add("--image-root", metavar="DIR", help="the folder of its images (default: the table's own)")
    add("--class-names", metavar="FILE", help="names for labels that are numbers, one a line")


def _one_or_many(sources: list[str]) -> str | list[str]:
    return sources if len(sources) > 1 else sources[0]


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
    add("--overwrite", action="store_true", help="replace the model that an earlier fit saved there")
    add("--unlabelled", metavar="DIR", help="more images, without labels, to self-train on")
    add("--trainer", help="default: Blend; with --attributes or --epochs, ATPBlend")
    add("--backbone", help=f"{BACKBONE_HELP} (default: SigLIP2-B/16 with DINOv2-S; for other trainers, ViT-B/16)")
    add("--attributes", nargs="+", metavar="WORD", help="attribute words for a trained prompt, or 'search'")
    add("--shots", type=int, metavar="K", help="training images per class (default: all)")
    add("--epochs", type=int, metavar="N", help="of a trained prompt")
    add("--template", help="the zero-shot sentence (default: 'a photo of a {}.')")
    add(
        "--no-hold-out",
        dest="hold_out",
        action="store_false",
        help="without a test split, train on every image, as Blend and ATPBlend always do",
    )
    add("--seed", type=int, default=1, help="of all random draws (default: 1)")
    _add_device(parser, TRAINING_PRECISIONS)
    add_pairs(parser)


def fit(args: Namespace) -> None:
    from atprompt.classifier import fitting
    from atprompt.config.reading import read_pairs

    keywords = inspect.signature(fitting.fit).parameters
    options = {name: value for name, value in vars(args).items() if value is not None and name in keywords}
    first, *rest = args.data  # which also hold any pair whose key is mistyped
    further = list(takewhile(lambda word: os.path.exists(word) or not word.isupper(), rest))
    options["data"] = _one_or_many([first, *further])
    settings = read_pairs([*rest[len(further) :], *args.pairs])
    if args.attributes:
        options["attributes"] = [word.strip() for words in args.attributes for word in words.split(",") if word.strip()]
    classifier = fitting.fit(**options, settings=settings, verbose=True)
    if classifier.evaluation:
        print(f"{classifier.evaluation}\nReport: {Path(args.output, 'report.html')}")
    elif args.hold_out:
        print(
            "There are too few images to measure accuracy. Cross-validation takes two in a class that are no "
            "near-copies, and holding out takes five."
        )
    words = f", with the attributes {', '.join(classifier.attributes)}" if classifier.attributes else ""
    print(f"Trained on {classifier.training_images:,} images{words}. Saved {classifier} in {args.output}")


def predict_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("images", nargs="*", metavar="IMAGE", help="files, and folders to search")
    parser.add_argument(
        "-k", "--top-k", type=int, default=3, metavar="K", help="classes to show for each image (default: 3)"
    )
    parser.add_argument("--format", choices=["table", "csv", "jsonl"], default="table")
    add = parser.add_argument_group("further outputs, which never move or replace a file").add_argument
    add("--sort-into", type=Path, metavar="DIR", help="copy the images into a folder for each class, and unknown/")
    add("--link", action="store_true", help="make symbolic links there, not copies")
    add("--to-label", type=Path, metavar="FILE", help="write the images most worth labelling next as a new CSV file")
    add("--to-label-count", type=int, metavar="N", help=f"how many (default: {TO_LABEL})")
    _add_device(parser, PRECISIONS)


def _line(prediction: Prediction, form: str, ranks: int) -> str:
    from atprompt.formats import csv_line, printable

    image, ranked = str(prediction.image), {name: round(chance, 6) for name, chance in prediction.probabilities.items()}
    if form == "jsonl":
        record = {"image": image, "label": prediction.label, "probabilities": ranked, "unknown": prediction.unknown}
        return json.dumps(record) + "\n"
    if form == "csv":
        cells = [cell for pair in ranked.items() for cell in pair]
        cells += [""] * (2 * ranks - len(cells))  # classes of one name, as ImageNet has them, share a rank
        return csv_line([image.encode(errors="backslashreplace").decode(), *cells, prediction.unknown])
    likeliest = "".join(f"{chance:6.1%} {printable(name):24}  " for name, chance in ranked.items())
    return f"{'unknown ' if prediction.unknown else ''}{likeliest}{printable(image)}\n"


def _print_predictions(predictions: Iterable[Prediction], form: str, ranks: int) -> int:
    """Print each as it comes, and return how many there were. `ranks` are the classes shown for an image."""
    from atprompt.formats import csv_line

    count = 0
    for count, prediction in enumerate(predictions, 1):
        if count == 1 and form == "csv":
            endings = ["", *(f"_{rank}" for rank in range(2, ranks + 1))]
            columns = [column + ending for ending in endings for column in ("label", "probability")]
            sys.stdout.write(csv_line(["image", *columns, "unknown"]))
        sys.stdout.write(_line(prediction, form, ranks))
    return count


def _check_predict(args: Namespace) -> None:
    require(args.images, "Name the images or folders to classify, and put them before --classes.")
    require(args.sort_into or not args.link, "--link is about --sort-into. Give that too.")
    require(args.to_label or args.to_label_count is None, "--to-label-count is about --to-label. Give that too.")
    if args.to_label:
        require(args.to_label.suffix.lower() == ".csv", "--to-label writes CSV. End the file's name in .csv.")
        is_free = not os.path.lexists(args.to_label.expanduser())
        require(is_free, f"{args.to_label} exists, and may hold your labels. Choose another name, or remove it.")


def predict(args: Namespace) -> int:
    from atprompt.classifier.labelling import Shortlist
    from atprompt.classifier.loading import load
    from atprompt.classifier.sorting import Sorter
    from atprompt.formats import printable
    from atprompt.images.reading import UnreadableImage

    _check_predict(args)
    classifier = load(args.model, args.precision, device=args.device, backbone=args.backbone)
    names = classifier.names(_classes(args, classifier.classes))
    for remark in classifier.naming_remarks(names):
        print(remark, file=sys.stderr)
    to_label = TO_LABEL if args.to_label_count is None else args.to_label_count
    shortlist = Shortlist(to_label, classifier.training_digests) if args.to_label else None
    sorter = Sorter(args.sort_into.expanduser(), names, args.link) if args.sort_into else None

    skipped: list[UnreadableImage] = []
    images = sorter.unsorted(args.images) if sorter else args.images
    predictions = classifier.stream(images, names, args.top_k, skipped, shortlist)
    if sorter:
        predictions = sorter.sorting(predictions)
    try:
        count = _print_predictions(predictions, args.format, min(args.top_k, len(names)))
    finally:
        for error in skipped:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
    require(count or skipped, f"There are no images in {', '.join(args.images)}.")

    if sorter:
        print(
            f"Sorted into {args.sort_into}: {sorter.added:,} added, {sorter.present:,} there already.", file=sys.stderr
        )
    if shortlist and count:
        shortlist.write(args.to_label.expanduser())
        print(
            f"The images most worth labelling are in {args.to_label}. Fill in its column 'label', "
            "and give it to fit after your other data.",
            file=sys.stderr,
        )
    return int(bool(skipped))


def evaluate_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_data(parser)
    parser.add_argument(
        "--report",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="where the report goes; it replaces only an earlier one (default: report.html)",
    )
    _add_device(parser, PRECISIONS)


def evaluate(args: Namespace) -> None:
    from atprompt.classifier.loading import load
    from atprompt.classifier.report import check_replaceable

    check_replaceable(args.report.expanduser())
    classifier = load(args.model, args.precision, device=args.device, backbone=args.backbone)
    options = {name: getattr(args, name) or "" for name in ("label_column", "path_column", "image_root", "class_names")}
    classes = _classes(args, classifier.classes)
    evaluation = classifier.evaluate(_one_or_many(args.data), classes, **options, verbose=True)
    print(evaluation, flush=True)
    evaluation.write_report(args.report)
    print(f"Report: {args.report}")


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
    parser.add_argument("--precision", choices=["fp32", "int8"], default="fp32", help="of an ONNX network's towers")


def export(args: Namespace) -> None:
    from atprompt.classifier.export import export_onnx, export_weights
    from atprompt.classifier.loading import load

    suffix, int8 = args.output.suffix, args.precision == "int8"
    require(suffix in (".safetensors", ".onnx"), "End the output's name in .safetensors for class weights, or .onnx.")
    require(suffix == ".onnx" or not int8, "Class weights hold no tower for int8. Export ONNX, or leave int8 out.")
    require(not args.output.exists(), f"{args.output} exists. Choose another name, or remove it.")
    classifier = load(args.model, "fp32", device="cpu", backbone=args.backbone)
    given = (classifier, args.output, _classes(args, classifier.classes))
    gap = export_onnx(*given, int8=int8) if suffix == ".onnx" else export_weights(*given)
    print(f"Wrote {args.output}. Its logits are within {gap:.1e} of predict's.")
