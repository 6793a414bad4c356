"""What goes into reading users' data, and what comes out of a folder or a table alike."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ClassNames = str | os.PathLike[str] | Sequence[str] | Mapping[int, str] | Mapping[str, str]


@dataclass
class ReadOptions:
    """What settles data that could be read in several ways. What is left empty is worked out from the data.

    Attributes:
        label_column: The header of the column of labels, or its number from 1.
        path_column: The same for the column of image paths or ids.
        image_root: The folder that holds a table's images.
        class_names: Names for labels that are numbers or ids: a file, a list in label order, or {label: name}.
    """

    label_column: str = ""
    path_column: str = ""
    image_root: str = ""
    class_names: ClassNames = ""

    def __post_init__(self) -> None:
        """Python callers also give a column's number as an integer, and names as a pandas Series or an array."""
        self.label_column, self.path_column = str(self.label_column), str(self.path_column)
        if hasattr(self.class_names, "to_dict"):
            self.class_names = self.class_names.to_dict()
        elif hasattr(self.class_names, "tolist"):
            self.class_names = self.class_names.tolist()

    @property
    def need_table(self) -> bool:
        return bool(self.label_column or self.path_column or self.image_root)


class Row(NamedTuple):
    path: str
    label: str  # "" for an image without one
    split: str | None  # None where the data does not say


class Reading(NamedTuple):
    rows: list[Row]
    source: str  # where the labels came from, in words
