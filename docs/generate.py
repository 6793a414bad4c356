"""Write the pages that are made from the code: python docs/generate.py"""

from pathlib import Path

from atprompt.engine.reference import key_sheets

KEYS = """# Config keys

`atprompt keys` prints this page, and `atprompt keys TRAINER` one trainer's part. An automatic key, written `-1` or
`auto`, takes the value for the trainer, dataset and protocol from [`configs/settings.yaml`](../configs/settings.yaml).
[training.md](training.md#settings) says how to set them.

"""

pages = {"keys.md": KEYS + "\n".join(sheet.markdown() for sheet in key_sheets())}
for name, text in pages.items():
    Path(__file__).with_name(name).write_text(text, encoding="utf-8")
