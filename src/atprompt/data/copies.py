"""Recognise copies of an image by their content: the same bytes or, in small images, the same pixels."""

from collections.abc import Iterable, Sequence

from atprompt.images.contents import Contents, contents_of
from atprompt.images.threads import spread, usual_workers

Survey = dict[str, Contents | None]  # by path; None for an image that cannot be read


def survey(paths: Iterable[str]) -> Survey:
    """Look into each file. A file is read again only once it has changed."""
    unique = list(dict.fromkeys(paths))
    return dict(zip(unique, spread(contents_of, unique, usual_workers())))


def copy_groups(paths: Sequence[str], found: Survey | None = None) -> list[int]:
    """For each path, the index of the first path that shows the same image, which is its own if it is no copy.

    The result serves as the `groups` of scikit-learn's splitters. `found` is a survey of the paths, if one is at hand.
    """
    found = found or survey(paths)
    first: dict[int | str, int] = {}
    pictures = [contents.picture if (contents := found[path]) else path for path in paths]
    return [first.setdefault(picture, index) for index, picture in enumerate(pictures)]


def digests(contents: Contents | None) -> set[str]:
    """What recognises an image later. Its file's digest holds even where another decoder gives other pixels."""
    return {f"{contents.file:016x}", f"{contents.picture:016x}"} if contents else set()


def digests_of(paths: Iterable[str]) -> list[str]:
    """The digests of all these images, in an order that says nothing of their paths."""
    return sorted({digest for contents in survey(paths).values() for digest in digests(contents)})
