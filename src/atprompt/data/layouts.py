"""Labels and splits from the names of folders, in the layouts that people publish."""

from collections.abc import Collection, Iterator

from atprompt.data.class_names import clean_name, name_key, some
from atprompt.data.folders import Folder
from atprompt.data.rows import Reading, Row
from atprompt.data.split_names import NO_LABEL_NAMES, TRAIN, UNLABELLED, parse_split, sibling_splits, split_in
from atprompt.errors import UserError, require

NO_CLASS = {"images", "image", "imgs", "img", "data", "unknown", "all"}  # what a split's only subfolder is often called


def read_layout(root: Folder, known: Collection[str] = ()) -> Reading:
    """The images below `root`, by class and split. Those that lie beside the splits are left out.

    `known` names are classes for certain, even where a folder of that name could be a mere wrapper.
    """
    known = set(map(name_key, known))
    root = unwrap(root, known)
    splits = _split_folders(root)
    if splits:
        rows = _rows_of_splits(splits, known)
        require(
            any(row.label for row in rows),
            f"The folders {some([folder.name for folder, _ in splits])} of {root.path} look like splits, and no labels "
            "were found. Put a folder per class in each, or a table of file names and labels beside them.",
        )
    elif any(map(_holds_splits, root.folders)):
        rows = list(_rows_of_splits_in_classes(root))
    else:
        rows = list(_class_rows(root, None))
        inner = {tuple(child.name for child in folder.filled()) for folder in root.folders}
        if len(inner) == 1 and len(shared := inner.pop()) > 1:
            return Reading(rows, f"the names of the outer folders, not of {some(shared, 3)} inside each")
    return Reading(rows, "the names of the folders")


def unwrap(folder: Folder, known: Collection[str] = ()) -> Folder:
    """Go down through folders that only hold one more folder of folders, as unpacking an archive leaves them."""
    while not folder.images and len(folder.filled()) == 1:
        (only,) = folder.filled()
        is_split = split_in(only.name) and only.name != folder.name and not _holds_splits(only)
        if only.images or is_split or name_key(only.name) in known:
            break
        folder = only
    return folder


def _holds_splits(folder: Folder) -> bool:
    return bool(sibling_splits([child.name for child in folder.filled()]))


def _split_folders(root: Folder) -> list[tuple[Folder, str]]:
    """The subfolders that are splits, the training split first. A class may be called "train" or "test tube" too."""
    folders = root.filled()
    family = sibling_splits([folder.name for folder in folders])
    splits = [(folder, family[folder.name]) for folder in folders if folder.name in family]
    if splits and all(folder.images for folder, _ in splits) and len(folders) > 2 * len(splits):
        return []  # a few among many classes
    if splits:
        return sorted(splits, key=lambda pair: pair[1] != TRAIN)
    for folder in folders:
        parsed = parse_split(folder.name)
        if not parsed or folder.images:
            continue
        others = [other.name for other in folders if other is not folder]
        if not others:
            return [(folder, parsed.split)]
        require(
            parsed.rest,
            f"{root.path} has {folder.name}, which may be a split or a class, beside {some(others)}. "
            f"If it is a split, give {folder.path} as the data. If it is a class, put an image directly in it.",
        )
    return []


def _rows_of_splits(splits: list[tuple[Folder, str]], known: set[str]) -> list[Row]:
    rows: list[Row] = []
    for folder, split in splits:
        folder = unwrap(folder, known)
        if split == UNLABELLED or _is_flat(folder, known):
            rows += [Row(image, "", split) for image in folder.all_images()]
        else:
            rows += _class_rows(folder, split)
            known = known | {name_key(child.name) for child in folder.filled()}
    return rows


def _is_flat(folder: Folder, known: set[str]) -> bool:
    """Whether a split holds its images without class folders: directly, or in one folder such as `test/images`."""
    names = [name_key(child.name) for child in folder.filled()]
    if len(names) == 1 and names[0] not in known:
        return names[0] in NO_CLASS or (split_in(names[0]) is not None and split_in(names[0]) == split_in(folder.name))
    return not names


def _class_rows(parent: Folder, split: str | None) -> Iterator[Row]:
    _refuse_loose(parent, "class", "Put each image in a folder named after its class, or give a table of labels.")
    for folder in parent.folders:
        images, name = folder.all_images(), clean_name(folder.name)
        if name.lower() in NO_LABEL_NAMES:
            name = ""
        elif not images and split in (None, TRAIN):
            others = [path for each in folder.walk() for paths in each.skipped.values() for path in paths]
            hint = f" that can be read, only files such as {others[0]}" if others else ""
            raise UserError(f"The class folder {folder.path} has no images{hint}. Add some, or remove it.")
        yield from (Row(image, name, split) for image in images)


def _rows_of_splits_in_classes(root: Folder) -> Iterator[Row]:
    _refuse_loose(root, "class", "Put each image in a folder named after its class.")
    advice = "Other images lie in CLASS/train, CLASS/test and the like, so all must."
    for class_folder in root.filled():
        _refuse_loose(class_folder, "split", advice)
        for folder in class_folder.filled():
            split = split_in(folder.name)
            require(split, f"{folder.path} is not named after a split. {advice}")
            require(
                folder.images or len(folder.filled()) < 2,
                f"{class_folder.path} may be a class, or a dataset whose classes are the folders in {folder.name}. "
                f"If it is a dataset, give it as the data. If it is a class, put an image directly in {folder.name}.",
            )
            name = "" if split == UNLABELLED else clean_name(class_folder.name)
            yield from (Row(image, name, split) for image in folder.all_images())


def _refuse_loose(folder: Folder, kind: str, advice: str) -> None:
    if folder.images:
        more = f", like {len(folder.images) - 1:,} more" if len(folder.images) > 1 else ""
        raise UserError(f"{folder.images[0]} is in no {kind} folder{more}. {advice}")
