"""`atprompt data` and `atprompt cache`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from atprompt.cli.common import add_root
from atprompt.errors import UserError, require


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
    from atprompt.data.check import problems
    from atprompt.data.dataset import DATASETS
    from atprompt.data.download import install
    from atprompt.formats import Sheet

    require(args.root or args.action == "list", "Name the folder of datasets with DATA or --root.")
    require(args.names or args.action != "download", "Name the datasets to download, or all. See: atprompt data list")
    require(
        args.action == "download" or not (args.archives or args.mirror), "--archives and --mirror are for download."
    )
    root, named = Path(args.root).expanduser(), [DATASETS[name] for name in args.names if name != "all"]
    published = sorted((dataset for dataset in DATASETS if dataset.parts()), key=lambda d: d.id)
    datasets = named if named and "all" not in args.names else published
    if args.action == "list":
        rows = []
        for dataset in datasets:
            state = (
                "ready"
                if (args.root or not dataset.parts()) and not dataset.missing(root / dataset.folder)
                else "missing"
            )
            rows.append(
                [dataset.id, dataset.__name__, dataset.folder, *(f"{n:,}" for n in dataset.sizes or [0] * 4), state]
            )
        header = ["Id", "Name", "Folder", "Classes", "Train", "Val", "Test", "State"]
        print(Sheet(f"Datasets in {args.root or '(no data root: set DATA)'}", header, rows).terminal(), end="")
        return 0
    if args.action == "check" and not args.names:
        datasets = [dataset for dataset in datasets if (root / dataset.folder).exists()]
        require(datasets, f"{root} holds none of the datasets. See: atprompt data list")
    failed = False
    for dataset in datasets:
        home = root / dataset.folder
        try:
            if args.action == "download" and (missing := dataset.missing(home)):
                require(dataset.can_download(), f"It has no download. Put {' and '.join(missing)} in {home}.")
                install(dataset.parts(), missing, home, args.archives or root, args.mirror)
            found = problems(dataset, args.root)
        except UserError as error:
            found = [str(error)]
        print(f"{dataset.id}: {'; '.join(found) or 'complete'}")
        failed |= bool(found)
    return int(failed)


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
