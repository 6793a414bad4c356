"""Users' own data: a folder per class, a CSV of paths and labels, a list of class names, or just images."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from PIL import Image

from atprompt.data.items import Item, Splits, visible
from atprompt.errors import UserError, one_of, require
from atprompt.files import read_text
from atprompt.images.reading import ImageLike
from atprompt.prompts.layout import name_tokens

MAX_CLASSES = 50_000
MAX_NAME = 1000  # characters; far more than fits a prompt
# HEIC is listed so that such photos are reported as unreadable, not passed over.
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".avif",
    ".ppm",
    ".pgm",
    ".jp2",
    ".heic",
    ".heif",
)
SPLITS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}
UNFINISHED = ".unfinished"  # where `fit` works, inside its output folder
OUTPUT_MARKS = ["model.safetensors", UNFINISHED]
DELIMITERS = ",;\t|"
TITLE_ROWS = 6  # how far down a class list its header may be
COLUMNS = {
    "path": r"(image|img|file|photo)?(path|name)?s?|(image|img)file(name|path)?",
    "label": r"labels?|class(es|name)?|category|labelname",
    "split": r"split|subset|set",
}

Row = tuple[str, str, int]  # path, class name, index of the split


def check_names(names: Sequence[str], distinct: bool = True) -> None:
    require(len(names) <= MAX_CLASSES, f"There are {len(names):,} classes, and the limit is {MAX_CLASSES:,}.")
    seen: dict[tuple[int, ...], str] = {}
    for name in names:
        require(isinstance(name, str), f"Class names must be text, and {name!r} is not.")
        require(len(name) <= MAX_NAME, f"The class name {name[:40]!r}… has {len(name):,} characters. Shorten it.")
        require(tokens := name_tokens(name), f"The class name {name!r} is blank. Name it or remove it.")
        if distinct and tokens in seen:
            raise UserError(
                f"The classes {seen[tokens]!r} and {name!r} read the same to CLIP. Merge them, or rename one."
            )
        seen[tokens] = name


def is_image(path: str | Path) -> bool:
    """By its name; or, since scrapers and cameras leave odd endings, by its first bytes."""
    if os.fspath(path).lower().endswith(SUFFIXES):
        return not os.path.isdir(path)
    if os.path.isfile(path):
        with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["JPEG", "PNG", "WEBP"]):
            return True
    return False


def _contents(folder: Path) -> list[str]:
    """Without our own outputs, so that a model saved among the photos never becomes a class."""
    paths = [os.path.join(folder, name) for name in visible(folder)]
    return [
        path for path in paths if not (os.path.isdir(path) and any(Path(path, mark).exists() for mark in OUTPUT_MARKS))
    ]


def images_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Image files at any depth, in sorted order. Links are followed, but not in a circle."""
    if (real := folder.resolve()) not in above:
        for path in _contents(folder):
            if os.path.isdir(path):
                yield from images_in(Path(path), above | {real})
            elif is_image(path):
                yield path


def expand(sources: Iterable[ImageLike]) -> Iterator[ImageLike]:
    """Each source, with folders replaced by their images."""
    for source in sources:
        require(
            isinstance(source, str | os.PathLike | Image.Image),
            f"Images are paths or PIL images, not {type(source).__name__}.",
        )
        source = os.path.expanduser(source) if isinstance(source, str) else source
        if isinstance(source, Image.Image) or not os.path.isdir(source):
            yield source
        else:
            yield from images_in(Path(source))


def read_labelled(path: Path) -> Splits:
    """The splits that the data itself has; without any, all is `train`. Classes are in sorted order."""
    path = path.expanduser().absolute()
    require(path.exists(), f"{path} does not exist. Give a folder with one folder of images per class, or a CSV.")
    rows = sorted(set(_folder_rows(path) if path.is_dir() else _csv_rows(path)))
    require(rows, f"{path} has no images. Give a folder with one folder of images per class, or a CSV.")
    names = sorted({name for _, name, _ in rows})
    check_names(names)
    for (file, name, _), (again, other, _) in pairwise(rows):
        if file == again:
            how = "in two splits" if name == other else f"as {name!r} and {other!r}"
            raise UserError(f"{path} lists {file} twice, {how}. Keep one.")
    labels, splits = {name: label for label, name in enumerate(names)}, Splits([], [], [])
    for file, name, split in rows:
        splits[split].append(Item(file, labels[name], name))
    return splits


def _clean(name: str) -> str:
    """macOS stores accents decomposed, and spreadsheets leave odd spaces."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    require(not re.search("[\ud800-\udfff]", name), f"The name {name!r} is not valid UTF-8. Rename it.")
    return name


def _folder_rows(root: Path) -> Iterator[Row]:
    def subfolders(folder: Path) -> list[Path]:
        entries = list(map(Path, _contents(folder)))
        loose = [entry for entry in entries if is_image(entry)]
        require(
            not loose,
            f"{loose[:1] and loose[0]} is in no class folder. Put each image in a folder named after its class.",
        )
        require(
            len(entries) <= 2 * MAX_CLASSES,
            f"{folder} has {len(entries):,} entries, and the limit is {MAX_CLASSES:,} classes.",
        )
        return [entry for entry in entries if entry.is_dir()]

    top = subfolders(root)
    # A class may be called "train"; a split's folder holds folders, not images.
    splits = [f for f in top if f.name.lower() in SPLITS and not any(map(is_image, _contents(f)))]
    others = [folder.name for folder in top if folder not in splits]
    if any(map(visible, splits)):
        require(
            not others,
            f"{root} has the split {splits[0].name} beside {others[:3]}. "
            "Each split needs a folder per class, and nothing else may lie beside the splits.",
        )
        parents = [(folder, SPLITS[folder.name.lower()]) for folder in splits]
    else:
        parents = [(root, 0)]
    for parent, split in parents:
        for folder in subfolders(parent):
            files = list(images_in(folder))
            require(files or split, f"The class folder {folder} has no images. Add some, or remove it.")
            yield from ((file, _clean(folder.name), split) for file in files)


def _table(path: Path, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    reader = csv.reader(io.StringIO(read_text(path)), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from error


def _csv_rows(path: Path) -> Iterator[Row]:
    def names_image(cell: str) -> bool:
        return cell.lower().endswith(SUFFIXES) or is_image(os.path.join(path.parent, cell))

    def entries(table: list[tuple[int, list[str]]]) -> int:
        return sum(len(row) > 1 and any(map(names_image, row)) for _, row in table)

    table = max((_table(path, delimiter) for delimiter in DELIMITERS), key=entries)
    require(entries(table), f"{path} has no row with an image file and a label, such as: cats/1.jpg,cat")
    first = next(index for index, (_, row) in enumerate(table) if any(map(names_image, row)))
    headers = [index for index in range(first) if len(table[index][1]) > 1 and any(_named(table[index][1]).values())]
    header, sample = table[headers[-1]][1] if headers else [], table[first][1]
    columns, width = _columns(path, header, sample, list(map(names_image, sample))), len(header or sample)
    for line, row in table[headers[-1] + 1 if headers else first :]:  # titles above the table are passed over
        file, name, split = (row[columns[key]] if columns.get(key, len(row)) < len(row) else "" for key in COLUMNS)
        require(
            names_image(file),
            f"{path}, line {line}: {file or row[0]!r} is not an image file. Correct or remove the line.",
        )
        require(name, f"{path}, line {line}: {file} has no label. Add one, or remove the line.")
        require(
            not any(row[width:]),
            f"{path}, line {line}: there are more cells than columns. Put quotes around a label with a comma.",
        )
        split = one_of(f"split in {path}, line {line}:", split.lower(), SPLITS) if "split" in columns else "train"
        yield os.path.normpath(path.parent / Path(file.replace("\\", "/")).expanduser()), _clean(name), SPLITS[split]


def _named(header: list[str]) -> dict[str, list[int]]:
    """For each kind of column, the cells whose text says that they may be it."""
    cells = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return {
        key: [i for i, cell in enumerate(cells) if cell and re.fullmatch(rule, cell)] for key, rule in COLUMNS.items()
    }


def _columns(path: Path, header: list[str], row: list[str], images: list[bool]) -> dict[str, int]:
    """Which column is which, from the header and the first row. Two columns need no header."""
    columns = {"path": images.index(True)}
    for key, indices in _named(header).items():
        named = [i for i in indices if (i < len(row) and images[i]) == (key == "path")]
        require(len(named) < 2, f"{path} has several columns that could be the {key}. Keep one.")
        columns |= {key: named[0]} if named else {}
    rest = [i for i, cell in enumerate(row) if cell and i not in columns.values()]
    if "label" not in columns:
        rest = [
            i
            for i in rest
            if not re.fullmatch(r"\W*(id|index|no)?\W*", "".join(header[i : i + 1]).lower()) or not header
        ]
        require(
            len(rest) == 1, f"Cannot tell which column of {path} is the label. Start it with the header: path,label"
        )
        columns["label"] = rest[0]
    return columns


def read_class_list(path: Path) -> list[str]:
    """One name a line. A CSV may also have a header, with titles above it and other columns beside it."""
    if path.suffix.lower() in (".csv", ".tsv"):
        names = _class_column(path)
    else:
        lines = [line.strip().rstrip(",;") for line in read_text(path).splitlines()]
        header = re.fullmatch(r"class(es|[ _]?names?)?|labels", "".join(lines[:1]).lower())
        tabbed = any("\t" in line for line in lines)
        names = _class_column(path) if tabbed else [re.sub(r'^"(.*)"$', r"\1", line) for line in lines[bool(header) :]]
    names = [name for name in map(_clean, names) if name]
    require(names, f"{path} has no class names. Write one on each line.")
    require(len(names) > 1 or "," not in names[0], f"{path} has all its names on one line. Write one on each line.")
    return names


def _class_column(path: Path) -> list[str]:
    tables = [_table(path, delimiter) for delimiter in DELIMITERS]
    for table in tables:
        for index, (_, header) in enumerate(table[:TITLE_ROWS]):
            columns = _named(header)["label"] or [
                i for i, cell in enumerate(header) if cell.lower() in ("name", "names")
            ]
            rows = [row for _, row in table[index + 1 :] if not row[0].startswith("```")]
            if len(columns) == 1 and not any(any(row[len(header) :]) for row in rows):
                above = [row[0] for _, row in table[:index] if not row[0].startswith(("#", "sep=", "```"))]
                require(
                    len(header) > 1 or not above,
                    f"{path} has {header[0]!r} below {above[:1]}, and it may be a header or a class. "
                    "Remove the lines above it, or start the file with the header 'class'.",
                )
                return [row[columns[0]] for row in rows if columns[0] < len(row)]
    table = max(tables, key=lambda table: sum(len(row) for _, row in table))
    for line, row in table:
        require(
            sum(map(bool, row)) == 1,
            f"{path}, line {line}: cannot tell which cell is the class name. Head its column 'class', "
            "and put quotes around a name with a comma.",
        )
    return ["".join(row) for _, row in table]
