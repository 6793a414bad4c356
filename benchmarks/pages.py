"""What the publishing scripts share: the recorded results, and the tables that they put into the manual."""

import json
import re
from functools import cache
from pathlib import Path

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"


@cache
def recorded(name):
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def markdown(header, body):
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body])


def filled(page, tables):
    """With `tables[KIND](WORD, ...)` between each `<!-- KIND: WORD ... -->` and the next `<!-- end -->`."""
    marked = rf"(<!-- ({'|'.join(tables)}): (.*?) -->\n).*?(<!-- end -->)"
    return re.sub(
        marked, lambda found: f"{found[1]}{tables[found[2]](*found[3].split())}\n{found[4]}", page, flags=re.DOTALL
    )


def rewrite(tables):
    """Fill these kinds of table on every page that has them."""
    for page in DOCS.glob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
