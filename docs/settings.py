"""Write settings.md and other-trainers.md from the code that they describe: python docs/settings.py"""

import dataclasses
import json
import typing
from pathlib import Path

from tokenloom import TrainConfig
from tokenloom.cli.settings import field_docs
from tokenloom.config.other_trainers import TABLE, TRAINERS
from tokenloom.core.resume_rules import OnResume

SETTINGS_HEAD = """# Settings

Each setting is a key in a TOML file, and a flag: `batch_size` under `[train]` is `--train.batch-size`. Nested tables,
such as `[[data.mix]]`, go in files only. [Coming from another trainer](other-trainers.md) maps the names of
Hugging Face, nanoGPT and LeRobot to these. This page is written by `docs/settings.py`.

## Writing values

Flags, TOML files and `TrainConfig.override` take the same shorthand. A run's `config.toml` holds the full values.

| Setting | Write | Notes |
|---|---|---|
| An integer | `20k`, `1.5M`, `2B`, `1e7`, `1_000` | `k` is 1,000. The count must be whole. TOML needs quotes: `"20k"` |
| A length in the schedule | `500`, `2k`, `1e3`; or `0.1`, `1.0` | A decimal up to 1.0 is a fraction of the run |
| A choice | `bf16`, `fp32`, `wsd` | These stand for `bfloat16`, `float32` and `warmup_stable_decay` |
| A boolean flag | `--train.compile`, `--train.exact false` | A bare flag means true |

## Changing a setting on resume

The column "On resume" says whether a run may be [resumed](resuming.md) with another value.

| On resume | Meaning |
|---|---|
"""
RESUME_LEGEND = {
    OnResume.PER_LAUNCH: "It applies to one launch only.",
    OnResume.FREE: "A new value is accepted, as long as it leaves the steps already taken as they were.",
    OnResume.BY_CONTENT: "The value may change, as when a file moves, but what it leads to must be the same.",
    OnResume.FIXED: "A resume refuses a new value. A branch (`--resume-from`) or `--init` may change it.",
    OnResume.PERMANENT: "It gives the weights their shape or meaning, so a branch must keep it too.",
}
OTHER_TRAINERS_HEAD = """# Coming from another trainer

This table gives tokenloom's [setting](settings.md) for each name in Hugging Face (the Trainer, TRL and peft), nanoGPT
and LeRobot. If you type one of their names as a flag, a TOML key or an override, the error gives ours:

```
$ tokenloom train --data.path books/ --out runs/books --learning-rate 3e-4
error: --learning-rate is a setting of Hugging Face and nanoGPT. Did you mean --optimizer.lr?
```

Batch sizes differ the most. Theirs are per device, and ours is global, so the number of GPUs never changes a run.
A Trainer run on 2 GPUs with `--per_device_train_batch_size 8 --gradient_accumulation_steps 4` becomes
`--train.batch-size 64 --train.micro-batch-size 8`.

This page is written by `docs/settings.py`.

"""


def table_row(*cells):
    return f"| {' | '.join(cells)} |\n"


def table_head(*titles):
    return table_row(*titles) + "|---" * len(titles) + "|\n"


def as_code(names):
    return ", ".join(f"`{name}`" for name in names)


def choices(hint):
    """Return the values of every Literal in a type."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def section(cls, name, outer_rule=None):
    """Return the tables of a dataclass and of those inside it. A rule on a whole table holds for all its keys."""
    docs, rows, subsections = field_docs(cls), [], []
    for field in dataclasses.fields(cls):
        rule = outer_rule or field.metadata.get("on_resume")
        nested = next(filter(dataclasses.is_dataclass, (field.type, *typing.get_args(field.type))), None)
        if nested:
            subsections.append(section(nested, f"{name}.{field.name}".strip("."), rule))
            continue
        default = "" if field.default in (None, (), dataclasses.MISSING) else f"`{json.dumps(field.default)}`"
        among = f" One of {as_code(choices(field.type))}." if choices(field.type) else ""
        rows.append(table_row(f"`{field.name}`", default, rule.value, docs[field.name] + among))
    title = f"## {name}\n\n{' '.join(cls.__doc__.split())}" if name else "## The run"
    return "".join([f"\n{title}\n\n", table_head("Key", "Default", "On resume", "Meaning"), *rows, *subsections])


def page():
    """Return the text of settings.md."""
    legend = [table_row(rule.value, RESUME_LEGEND[rule]) for rule in OnResume]
    return "".join([SETTINGS_HEAD, *legend, section(TrainConfig, "")])


def other_trainers_page():
    """Return the text of other-trainers.md."""
    rows = [table_row(f"`{row.ours}`", *map(as_code, row.names().values()), row.advice) for row in TABLE]
    return "".join([OTHER_TRAINERS_HEAD, table_head("tokenloom", *TRAINERS, "Notes"), *rows])


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
    Path(__file__).with_name("other-trainers.md").write_text(other_trainers_page(), encoding="utf-8")
