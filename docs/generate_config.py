"""Writes docs/config.md from the config's models: python docs/generate_config.py"""

import inspect
import json
import sys
from pathlib import Path

import torch
from pydantic.fields import FieldInfo

from deepspeed._config.base import Section, Status, key_of
from deepspeed._config.training import ParsedConfig
from deepspeed._engine import lr_schedules

PAGE = Path(__file__).with_name("config.md")

INTRODUCTION = """\
<!-- Written by docs/generate_config.py. Change the models or that script, then run it. -->
# Configuration

`deepspeed.initialize(config=...)` takes a dict, the path of a file, or a file's contents in base64.

```json
{
  "train_micro_batch_size_per_gpu": 8,
  "gradient_accumulation_steps": 4,
  "bf16": {"enabled": true},
  "optimizer": {"type": "AdamW", "params": {"lr": 3e-4}},
  "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 100, "total_num_steps": 10000}},
  "zero_optimization": {"stage": 3}
}
```

## Batch sizes

    train_batch_size = train_micro_batch_size_per_gpu * gradient_accumulation_steps * data-parallel ranks

Give either batch size or both; the rest is worked out, with one accumulation step where that is left open.
Values that do not fit are an error.

Under tensor parallelism without an `mpu`, `train_batch_size` counts *all* ranks, as upstream's does, though the ranks
of a group share a batch: at `autotp_size` 2, give twice the samples of an update. `engine.train_batch_size()` gives the
true number. A total that fits only the data-parallel ranks is read so, with a warning if a value is derived from it.

## Files and values

- A file is JSON or Hjson, in UTF-8 or UTF-16. Comments, trailing commas and a byte-order mark are fine. A duplicate
  key, an empty file, more than 1 MB or more than 50 levels of nesting is an error.
- `"auto"` means the default, unless a client such as transformers has filled it in.
- Numbers and booleans may be quoted. A size may be a float such as `5e8`, and is rounded down.
- A misspelt or misplaced key is an error that suggests the right one. Any other unknown key is an error inside a
  section and draws one warning at the top level, where more than 1,000 are an error.
- Keys that start with `_` are remarks. Top-level keys with a dot, which some clients add, are ignored.

Faults raise `deepspeed.DeepSpeedConfigError`, a `ValueError`.

## Learning-rate schedules

`scheduler.params` holds the arguments of the class in `deepspeed.runtime.lr_schedules`. The engine steps the schedule
once per update. A rate or momentum may be a list with one value for each parameter group.

| `type` | Shape | `params`, with their defaults |
| --- | --- | --- |
{schedules}

`warmup_type` is `"log"` or `"linear"`. A warm-up takes at least two steps.

## Keys

| Status | Meaning |
| --- | --- |
| works | It does what the table says. |
| hint | It tunes upstream's implementation. It is checked and accepted, and has no effect here. |
| speedup | It asks for a faster way that is not here. The plain way runs, with one warning. |
| refused | Switching it on is an error that names the key. Switched off, it loads. |
"""


def schedules() -> str:
    rows = []
    for name in lr_schedules.VALID_LR_SCHEDULES:
        kind = getattr(lr_schedules, name)
        parameters = list(inspect.signature(kind).parameters.values())[1:-1]
        listed = (
            f"`{p.name}` " + ("(required)" if p.default is p.empty else json.dumps(p.default)) for p in parameters
        )
        rows.append(f"| `{name}` | {kind.__doc__.splitlines()[0]} | {', '.join(listed)} |")
    return "\n".join(rows)


def default_of(field: FieldInfo) -> str:
    value = field.get_default(call_default_factory=True)
    if value == sys.maxsize:
        return "no limit"
    if isinstance(value, list) and value:
        return ", ".join(f"`{name.rpartition('.')[2]}`" for name in value)
    return f"`{json.dumps(str(value) if isinstance(value, torch.dtype) else value)}`"


def spelt(name: str, field: FieldInfo) -> str:
    return " or ".join(f"`{each}`" for each in (name, *key_of(field).aliases))


def table(section: type[Section]) -> list[str]:
    rows, idle = [], []
    for name, field in section.model_fields.items():
        status = key_of(field).status
        if section.subsection(name):
            continue
        if status is Status.IDLE:
            idle.append(spelt(name, field))
        else:
            rows.append(f"| {spelt(name, field)} | {default_of(field)} | {status.value} | {field.description} |")
    blocks = ["\n".join(["| Key | Default | Status | Meaning |", "| --- | --- | --- | --- |", *rows])] if rows else []
    if idle:
        blocks.append(f"Accepted, but only of use to a feature that is not here: {', '.join(idle)}.")
    return blocks


def render() -> str:
    sections = dict(ParsedConfig.sections())
    blocks = [INTRODUCTION.replace("{schedules}", schedules()).rstrip(), "### Top level", *table(ParsedConfig)]
    for path, section in list(sections.items())[1:]:
        field = sections[path[:-1]].model_fields[path[-1]]
        if body := table(section):
            blocks += [f"### {spelt('.'.join(path), field)}", field.description or "", *body]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
