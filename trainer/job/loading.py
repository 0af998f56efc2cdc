"""Reading a job from its TOML file or from dicts, with `--set`'s changes."""

import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dinrec.inputs.config import DataConfig, EventsConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import keep_table
from dinrec.inputs.reading.files import full_name, is_table
from dinrec.trainer.job.config import Job, TrainConfig
from dinrec.trainer.job.mistakes import describe_mistake

_EPOCHS_WITHOUT_VALID = 4
_FROM_DATA = "If this is data, `dinrec init` writes a job for it."
_PATHS = {source.SECTION: (*source.PATHS, "cache") for source in (DataConfig, EventsConfig)} | {
    "train": ("warm_start",)
}


def load_job(source: str | PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Job:
    """Read a job from its file, or from nested dicts of the same shape.

    `overrides` maps dotted keys to values, such as `{"model.name": "dpn"}`. An Arrow table or a DataFrame
    may stand wherever a job names data files.
    """
    if isinstance(source, Mapping):
        return _validated(_copied(source), Path("job"), overrides)
    try:
        return parse_job(Path(source).read_text("utf-8-sig"), Path(source), overrides)
    except OSError as error:
        raise UserError(f"{source}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise UserError(f"{source}: a job is TOML in UTF-8. {_FROM_DATA}") from error


def parse_job(text: str, path: Path, overrides: Mapping[str, Any] | None = None) -> Job:
    try:
        return _validated(tomllib.loads(text), path, overrides)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: {error}" + ("" if path.suffix == ".toml" else f". {_FROM_DATA}")) from error


def _validated(settings: dict[str, Any], path: Path, overrides: Mapping[str, Any] | None) -> Job:
    for key, value in (overrides or {}).items():
        *sections, name = key.split(".")
        table = settings
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise UserError(f"{key}: {section} is a value, not a section")
        table[name] = _copied(value)
    for section, keys in _PATHS.items():
        if isinstance(table := settings.get(section, {}), dict):
            table.update({key: _anchored(table[key], path.parent) for key in keys if key in table})
            table.update({key: keep_table(table[key], table.get("cache")) for key in keys if is_table(table.get(key))})
    try:
        job = Job.model_validate(settings)
    except ValidationError as error:
        raise UserError("\n".join(f"{path}: {describe_mistake(problem, Job)}" for problem in error.errors())) from error
    if job.validates or "epochs" in job.train.model_fields_set:
        return job
    # It stays a default, which a run's stored value goes before.
    values: dict[str, Any] = dict(job.train, epochs=_EPOCHS_WITHOUT_VALID)
    train = TrainConfig.model_construct(job.train.model_fields_set, **values)
    return job.model_copy(update={"train": train})


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts, where the value is TOML and a bare word is a string. Paths start from the current folder."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(f"--set {assignment}: expected KEY=VALUE, such as train.epochs=3")
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = text
    return {key: _from_here(key, value) for key, value in overrides.items()}


def _from_here(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _from_here(f"{key}.{name}", item) for name, item in value.items()}
    section, _, name = key.partition(".")
    return _anchored(value, Path()) if name in _PATHS.get(section, ()) else value


def _copied(value: Any) -> Any:
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _anchored(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_anchored(item, folder) for item in value]
    return full_name(fspath(value), folder) if isinstance(value, str | PathLike) else value
