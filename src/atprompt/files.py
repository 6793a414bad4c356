"""Where things are kept, and writes that are whole or absent."""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from atprompt.errors import UserError, require


def cache_folder() -> Path:
    return Path(os.environ.get("ATPROMPT_CACHE") or user_cache_path("atprompt")).expanduser()


def write(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Write beside `path`, then rename. Only files that carry their own checksum may skip `durable`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore or delete it.") from error


def read_text(path: Path) -> str:
    """The text of a file that a user wrote: UTF-8, UTF-16 with its byte-order mark, or Western Windows text."""
    from bs4.dammit import UnicodeDammit

    if not (content := path.read_bytes()):
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    western = encoding == "cp1252" and not re.search(r"[^\0-\x7f\s]{3}", text)  # other scripts come out as such runs
    advice = "Save it as UTF-8 (in Excel: 'CSV UTF-8')."
    require(western or encoding.startswith("utf"), f"{path} is not UTF-8 text. {advice}")
    require("\0" not in text, f"{path} has NUL bytes, so it is not plain text. {advice}")
    return re.sub(r"\r\n?", "\n", text)
