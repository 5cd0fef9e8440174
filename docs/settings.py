"""Write settings.md from the settings' own dataclasses: python docs/settings.py"""

import dataclasses
import json
import typing
from pathlib import Path

from tokenloom import TrainConfig
from tokenloom.cli.settings import field_docs

HEAD = """# Settings

Each is a key in a TOML file, and a flag: `batch_size` under `[train]` is `--train.batch-size`. Lists of tables, such as
`[[data.mix]]`, go in files only. This page is written by `docs/settings.py`.
"""


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def section(cls, name):
    docs, rows, inner = field_docs(cls), [], []
    for field in dataclasses.fields(cls):
        table = next(filter(dataclasses.is_dataclass, (field.type, *typing.get_args(field.type))), None)
        if table:
            inner.append(section(table, f"{name}.{field.name}".strip(".")))
        else:
            default = "" if field.default in (None, (), dataclasses.MISSING) else f"`{json.dumps(field.default)}`"
            among = f" One of {', '.join(f'`{c}`' for c in choices(field.type))}." if choices(field.type) else ""
            rows.append(f"| `{field.name}` | {default} | {docs[field.name]}{among} |\n")
    title = f"## {name}\n\n{cls.__doc__}" if name else "## The run"
    return "".join([f"\n{title}\n\n| Key | Default | Meaning |\n|---|---|---|\n", *rows, *inner])


def page():
    return HEAD + section(TrainConfig, "")


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
