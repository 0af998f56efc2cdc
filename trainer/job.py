"""A job: every section of its TOML file, checked."""

import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w
from pydantic import Field, ValidationError, model_validator

from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.inputs.config import AGE, Schema, Section
from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import keep_table
from dinrec.inputs.reading.files import full_name, is_table
from dinrec.models.config import ModelConfig
from dinrec.trainer.mistakes import describe_mistake

_EPOCHS_WITHOUT_VALID = 4
_FROM_DATA = "If this is data, `dinrec init` writes a job for it."
_PATHS = {"data": ("train", "valid", "test", "cache"), "events": ("path", "items", "cache"), "train": ("warm_start",)}


class TrainConfig(Section):
    epochs: int = Field(10, ge=1)
    """Passes over the training rows, at most. Without valid rows, nothing stops overfitting, and the default is 4."""
    batch_size: int = Field(1024, ge=1)
    """Samples in a step, over all ranks."""
    lr: float = Field(3e-3, gt=0)
    """Adam's learning rate for the tower."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which both learning rates rise from nothing."""
    decay: Literal["none", "linear", "cosine"] = "linear"
    """How both learning rates fall to zero over all epochs. Pre-training keeps them up."""
    clip_norm: float | None = Field(None, gt=0)
    """Scale the tower's gradient down to at most this norm."""
    averaging: int = Field(100, ge=1)
    """Score with the tower's weights averaged over about this many steps; 1 turns that off."""
    patience: int = Field(2, ge=1)
    """Stop after this many validations without a better AUC."""
    validate_every: int | None = Field(None, ge=1)
    """Steps between validations; an epoch if unset."""
    checkpoint_seconds: float = Field(600, gt=0)
    """Save once this long has passed since the last checkpoint was written. Each validation also leaves one."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Also save every so many steps."""
    max_steps: int | None = Field(None, ge=1)
    """Stop here, also in DPN's pre-training. The schedule ignores it, so a later start can go on."""
    warm_start: str | None = None
    """A run to start from. Its ids keep their vectors and optimizer state, and new ids get rows."""
    timeout: float = Field(120, gt=0)
    """Seconds of silence from a rank that end the job. A step may take five times as long, and NCCL waits longer."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the initial weights and every batch."""
    compile: bool | None = None
    """Compile the tower, with Numba on CPUs and torch.compile on GPUs. If unset, when the job repays it."""
    cuda_graph: bool = True
    """On GPUs, replay the tower's step as a CUDA graph."""
    strict: bool = False
    """End with an error if a kernel, compiling or capturing fails, instead of taking a slower way."""
    bf16: bool = True
    """On GPUs, train the tower's matrix products in bfloat16."""


class Job(Schema):
    model: ModelConfig = ModelConfig()
    embeddings: EmbeddingsConfig = EmbeddingsConfig()
    train: TrainConfig = TrainConfig()

    @property
    def pattern_history(self) -> str:
        return self.model.dpn.history or next(iter(self.all_histories))

    @property
    def refiner_fields(self) -> list[str]:
        """The refinement network sees a window alone, and so no ages, which depend on the candidate."""
        return [name for name in self.fields(self.pattern_history) if name != AGE]

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))

    @model_validator(mode="after")
    def _pattern_history_exists(self) -> Self:
        if self.pattern_history not in self.all_histories:
            raise ValueError(f"model.dpn.history: {self.pattern_history!r} is not among {list(self.all_histories)}")
        return self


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
    for key in ("label",) if job.data else ("user", "item"):
        if not getattr(job.source, key):
            raise UserError(f"{path}: {'data' if job.data else 'events'}.{key}: must name a column, found ''")
    if job.validates or "epochs" in job.train.model_fields_set:
        return job
    return job.model_copy(update={"train": job.train.model_copy(update={"epochs": _EPOCHS_WITHOUT_VALID})})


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
