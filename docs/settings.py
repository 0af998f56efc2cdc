"""Write settings.md from the job's sections: `python docs/settings.py`."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.inputs.config import DataConfig, EventsConfig, Feature, HistoryConfig, SourceConfig
from dinrec.models.config import ModelConfig
from dinrec.models.registry import ENCODERS, HEADS
from dinrec.trainer.job.config import TrainConfig

PARTS = {name: registry[name] for registry in (ENCODERS, HEADS) for name in registry.built_in}
SECTIONS = {
    "`[data]`": DataConfig,
    "`[events]`": EventsConfig,
    "In `[data]` or `[events]`": SourceConfig,
    "Each of `[features]`": Feature,
    "Each of `[histories]`": HistoryConfig,
    "`[model]`": ModelConfig,
    **{f"`[model.{name}]`": part for name, part in PARTS.items() if part.model_fields},
    "`[embeddings]`": EmbeddingsConfig,
    "`[train]`": TrainConfig,
}
INTRODUCTION = """# Settings

A job has `[data]`, `[features]` and `[histories]`, or else `[events]`. `--set KEY=VALUE` changes any dotted key; the
value is TOML, and a bare word is a string. Paths are relative to the job file. `settings.py` writes this page."""


def rows(section: type[BaseModel]) -> Iterator[str]:
    for statement, after in pairwise(ast.parse(inspect.getsource(section)).body[0].body):
        is_documented = isinstance(statement, ast.AnnAssign) and isinstance(after, ast.Expr)
        if is_documented and statement.target.id in section.model_fields:
            field = section.model_fields[statement.target.id]
            default = (
                "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
            )
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            among = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            yield f"| `{statement.target.id}` | {default} | {after.value.value.strip()}{among} |"


def page() -> str:
    header = "| key | default | meaning |\n|---|---|---|"
    tables = [f"## {title}\n\n" + "\n".join([header, *rows(section)]) for title, section in SECTIONS.items()]
    return "\n\n".join([INTRODUCTION, *tables]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
