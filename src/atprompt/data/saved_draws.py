"""Read the few-shot draws that CoOp saved in `split_fewshot/`, without running anything in them."""

import pickle
from pathlib import Path, PureWindowsPath
from typing import Any

from atprompt.data.items import Item
from atprompt.errors import UserError

DEEPEST = 5  # parts in an image's path below the dataset's image folder


class _Datum:
    _impath: str
    _label: int
    _classname: str


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name != "Datum":
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return _Datum


def read_draw(path: Path, images: Path) -> dict[str, list[Item]]:
    """The file's splits. Its paths are absolute, so each is found again below `images` by its last parts."""
    try:
        with path.open("rb") as file:
            saved = _Unpickler(file).load()
        rows = {
            split: [(PureWindowsPath(d._impath).parts, int(d._label), str(d._classname)) for d in saved[split]]
            for split in (["train", "val"] if "val" in saved else ["train"])
        }
    except Exception as error:  # a foreign file can fail in any way
        raise UserError(f"{path} is not a few-shot draw of CoOp's ({error}). Move it away to draw afresh.") from error

    def find(parts: tuple[str, ...]) -> str:
        for count in range(1, DEEPEST + 1):
            if (image := images.joinpath(*parts[-count:])).is_file():
                return str(image)
        raise UserError(
            f"{path} lists {'/'.join(parts[-2:])}, which is not in {images}. Restore it, or move that file away."
        )

    return {split: [Item(find(parts), label, name) for parts, label, name in rows[split]] for split in rows}
