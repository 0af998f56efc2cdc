"""The Deep Pattern Network (Zhang et al., SIGIR 2024): DIN, plus attention over short runs of events.

This file has its settings and tables. `encoder.py` has the model, and `refiner.py` the network that is pre-trained.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from dinrec.models.config import ModelConfig
from dinrec.models.registry import EncoderConfig, register_encoder
from dinrec.models.spec import HistorySpec, TableSet

if TYPE_CHECKING:
    from dinrec.models.parts import Encoder


@register_encoder("dpn")
class DPNConfig(EncoderConfig):
    TRAINING_ONLY = frozenset({"pretrain_epochs"})

    history: str | None = None
    """The history that patterns come from; the first if unset. The others get DIN."""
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

    def build(self, model: ModelConfig, history: HistorySpec) -> "Encoder":
        # These need torch, which reading a job should not wait for.
        from dinrec.models.encoders.din import DIN
        from dinrec.models.encoders.dpn.encoder import DPN

        return DPN(model, self, history) if self._has_patterns(history) else DIN(model, history, with_sum=True)

    def own_tables(self, history: HistorySpec) -> TableSet | None:
        """Those of the refinement network, if it has something to choose."""
        if self._has_patterns(history) and self.refinement and self.keep < self.window:
            return TableSet(name="refiner", features=history.stored_fields, dim=self.refiner_dim)
        return None

    def check(self, histories: Sequence[str]) -> None:
        if self.history and self.history not in histories:
            raise ValueError(f"history: {self.history!r} is not among {list(histories)}")

    def _has_patterns(self, history: HistorySpec) -> bool:
        return history.name == self.history if self.history else history.index == 0

    @model_validator(mode="after")
    def _window_holds_pattern(self) -> Self:
        if self.keep > self.window:
            raise ValueError(f"keep = {self.keep} can't exceed window = {self.window}")
        return self
