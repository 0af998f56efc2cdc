"""A job: every section of its TOML file, checked."""

from typing import Literal, Self

import tomli_w
from pydantic import Field, model_validator

from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.inputs.config import Schema, Section
from dinrec.models.config import ModelConfig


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
    """Stop here, also in pre-training. The schedule ignores it, so a later start can go on."""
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

    def completed(self) -> Self:
        """With the settings of the model's parts filled in, as a run stores it."""
        return self.model_copy(update={"model": self.model.completed()})

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))

    @model_validator(mode="after")
    def _parts_fit_histories(self) -> Self:
        for name, part in self.model.parts.items():
            try:
                part.check(list(self.all_histories))
            except ValueError as error:
                raise ValueError(f"model.{name}.{error}") from error
        return self
