"""An evaluation as one self-contained HTML page, whose size does not grow with the data."""

import base64
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

from atprompt.errors import require
from atprompt.files import write
from atprompt.formats import printable
from atprompt.images.reading import PhotoReader, PixelRange, UnreadableImage

if TYPE_CHECKING:
    from atprompt.classifier.evaluation import Evaluation

THUMBNAILS = 48  # of mistakes, and as many of suspect labels
THUMBNAIL_SIDE = 160
OPENING = '<!doctype html>\n<meta name="generator" content="atprompt">\n'  # by which a report is known as ours


def is_report(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(OPENING)) == OPENING.encode()


def check_replaceable(path: Path) -> None:
    require(
        not os.path.lexists(path) or is_report(path),
        f"{path} exists, and is no report of atprompt's. Move it, or name another file (--report).",
    )


def write_report(evaluation: Evaluation, path: Path) -> None:
    check_replaceable(path)
    write(path, OPENING + render(evaluation, whole_page=True))


def thumbnail(path: str, pixel_range: PixelRange | None) -> str:
    """A small JPEG without the photo's metadata, as a data URL; or "" if the file can no longer be read."""
    try:
        image = PhotoReader(pixel_range, THUMBNAIL_SIDE, THUMBNAIL_SIDE**2)(path)
    except UnreadableImage:
        return ""
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.info.clear()
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def render(evaluation: Evaluation, whole_page: bool) -> str:
    """The page; or, for a notebook, its body with styles that touch nothing else."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["printable"] = printable
    templates.filters["file_name"] = lambda path: printable("/".join(Path(path).parts[-2:]))
    templates.filters["thumbnail"] = lambda path: (
        evaluation.thumbnails.get(path) or thumbnail(path, evaluation.pixel_range)
    )
    classes, counts, shares = evaluation.confusion()
    return templates.get_template("report.html").render(
        whole_page=whole_page,
        evaluation=evaluation,
        sheet=evaluation.sheet(),
        classes=classes,
        counts=counts.tolist(),
        shares=shares.tolist(),
        most=THUMBNAILS,
    )
