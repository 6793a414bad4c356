"""`atprompt data` and `atprompt cache`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from atprompt.cli.common import add_root
from atprompt.errors import UserError, require

if TYPE_CHECKING:
    from atprompt.data.dataset import Dataset


def data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["download", "check", "list"])
    parser.add_argument(
        "names", nargs="*", default=[], metavar="NAME", help="dataset ids, or all; check and list default to all"
    )
    add_root(parser)
    parser.add_argument(
        "--archives", type=Path, metavar="DIR", help="where you keep archives already downloaded (default: the root)"
    )
    parser.add_argument(
        "--mirror", default="", metavar="URL", help="a server of yours that has the archives under their own names"
    )


def data(args: Namespace) -> int:
    from atprompt.data.dataset import DATASETS

    require(args.root or args.action == "list", "Name the folder of datasets with DATA or --root.")
    require(args.names or args.action != "download", "Name the datasets to download, or all. See: atprompt data list")
    require(
        args.action == "download" or not (args.archives or args.mirror), "--archives and --mirror are for download."
    )
    datasets = [DATASETS[name] for name in args.names if name != "all"]
    if not datasets or "all" in args.names:
        datasets = sorted((dataset for dataset in DATASETS if dataset.parts()), key=lambda dataset: dataset.id)
    if args.action == "list":
        _list(datasets, args.root)
        return 0

    root = Path(args.root).expanduser()
    if not args.names:
        datasets = [dataset for dataset in datasets if (root / dataset.folder).exists()]
        require(datasets, f"{root} holds none of the datasets. See: atprompt data list")
    failed = False
    for dataset in datasets:
        found = _download_and_check(dataset, root, args)
        print(f"{dataset.id}: {'; '.join(found) or 'complete'}")
        failed |= bool(found)
    return int(failed)


def _list(datasets: list[type[Dataset]], root: str) -> None:
    from atprompt.formats import Sheet

    rows = []
    for dataset in datasets:
        can_be_found = root or not dataset.parts()
        is_ready = can_be_found and not dataset.missing(Path(root).expanduser() / dataset.folder)
        sizes = [f"{size:,}" for size in dataset.sizes or [0] * 4]
        rows.append([dataset.id, dataset.__name__, dataset.folder, *sizes, "ready" if is_ready else "missing"])
    header = ["Id", "Name", "Folder", "Classes", "Train", "Val", "Test", "State"]
    print(Sheet(f"Datasets in {root or '(no data root: set DATA)'}", header, rows).terminal(), end="")


def _download_and_check(dataset: type[Dataset], root: Path, args: Namespace) -> list[str]:
    """What is wrong with the dataset, once it is downloaded if that was asked for."""
    from atprompt.data.check import problems
    from atprompt.data.download import install

    home = root / dataset.folder
    try:
        missing = dataset.missing(home) if args.action == "download" else []
        if missing:
            require(dataset.can_download(), f"It has no download. Put {' and '.join(missing)} in {home}.")
            install(dataset.parts(), missing, home, args.archives or root, args.mirror)
        return problems(dataset, args.root)
    except UserError as error:
        return [str(error)]


def cache_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="show", choices=["show", "clear"])
    parser.epilog = "ATPROMPT_CACHE sets the location, and ATPROMPT_CACHE_GB the size limit."


def cache(args: Namespace) -> None:
    from atprompt.images.store import open_store

    store = open_store()
    if args.action == "clear":
        store.clear()
    sizes = [stat.st_size for _, stat in store.entries()]
    print(f"{store.folder}: {len(sizes):,} entries, {sum(sizes) / 1e6:,.1f} MB of at most {store.limit / 1e9:g} GB")
