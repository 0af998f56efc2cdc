"""The job's `[model]` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from dinrec.models.registry import tower_names

Activation = Literal["dice", "prelu", "relu"]
Attention = Literal["concat", "outer"]
Layers = list[Annotated[int, Field(ge=1, le=16_384)]]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class DPNConfig(_Section):
    history: str | None = None
    """The history that patterns come from; the first if unset."""
    patterns: int = Field(5, ge=1, le=64)
    """K, the number of patterns retrieved."""
    window: int = Field(5, ge=1, le=32)
    """l, the events in a retrieved pattern."""
    keep: int = Field(3, ge=1)
    """s, the events in a refined pattern."""
    retrieval: bool = True
    """If false, the patterns end at the K newest events."""
    refinement: bool = True
    """If false, a pattern keeps its last s events, and nothing is pre-trained."""
    pattern_attention: bool = True
    """If false, the patterns are averaged."""
    refiner_dim: int = Field(8, ge=4, le=1024, multiple_of=4)
    """Floats per field in the refinement network's own tables."""
    pretrain_epochs: float | None = Field(None, gt=0)
    """Passes that pre-train the refinement network. If unset, 2,000 steps' worth, but from one to four."""

    @model_validator(mode="after")
    def _window_holds_pattern(self) -> Self:
        if self.keep > self.window:
            raise ValueError(f"keep = {self.keep} can't exceed window = {self.window}")
        return self


class ModelConfig(_Section):
    name: str = "din"
    """`base`, `din`, `dpn`, or a [tower of your own](extending.md)."""
    dim: int = Field(32, ge=4, le=1024)
    """Floats per field, a multiple of 4."""
    attention: Attention = "concat"
    """What the activation unit sees of an event and the candidate."""
    attention_layers: Layers = Field([80, 40], min_length=1)
    """The activation unit's hidden widths."""
    head_layers: Layers = [200, 80]
    """The head's hidden widths."""
    activation: Activation = "dice"
    """The activation in both."""
    softmax: bool = False
    """Normalise each history's attention weights."""
    paper: bool = False
    """The papers' exact models: no positions, no extra inputs to the head, and `outer` unless told otherwise."""
    dpn: DPNConfig = DPNConfig()

    @property
    def refines(self) -> bool:
        """Whether there is a refinement network, with something to choose."""
        return self.name == "dpn" and self.dpn.refinement and self.dpn.keep < self.dpn.window

    @model_validator(mode="before")
    @classmethod
    def _paper_attention(cls, given: Any) -> Any:
        return {"attention": "outer", **given} if isinstance(given, dict) and given.get("paper") else given

    @field_validator("name")
    @classmethod
    def _known_tower(cls, name: str) -> str:
        if name not in tower_names():
            known = ", ".join(map(repr, tower_names()))
            raise ValueError(f"{name!r} is not among {known}; a tower of your own needs the script that registers it")
        return name

    @field_validator("dim")
    @classmethod
    def _whole_vectors(cls, dim: int) -> int:
        if dim % 4:
            raise ValueError(f"must be a multiple of 4, as FBGEMM requires; use {dim - dim % 4} or {dim + -dim % 4}")
        return dim
