"""The job's `[data]`, `[features]` and `[histories]` sections."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_TABLE_ROWS = 2**31 - 1
MAX_HISTORY_LENGTH = 65_536

Paths = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v), Field(min_length=1)]


class Section(BaseModel):
    """A part of a job. It takes no unknown key and converts no type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    train: Paths
    """Training rows: a file, folder, glob or URL, or a list of them, relative to the job file."""
    valid: Paths | None = None
    """Rows that choose the best checkpoint and stop training early."""
    test: Paths | None = None
    """Rows that the best checkpoint is measured on."""
    label: str
    """The column of 0s and 1s."""
    group: str | None = None
    """The column that GAUC groups by, usually the user. It need not be a feature."""
    weight: str | None = None
    """A column of weights, for the loss and the metrics."""
    cache: str | None = None
    """The folder for encoded data; `dinrec` in the user's cache folder if unset."""


class Feature(Section):
    kind: Literal["id", "bag", "number"]
    """One id, a list of ids whose vectors are summed, or a number."""
    hash: int | None = Field(None, ge=1, le=MAX_TABLE_ROWS)
    """Hash the ids into this many rows instead of giving each its own."""
    min_count: int = Field(1, ge=1)
    """Ids in fewer training samples than this count as unseen."""

    @model_validator(mode="after")
    def _options_fit_kind(self) -> Self:
        if self.kind == "number" and (self.hash or self.min_count > 1):
            raise ValueError("a number takes neither hash nor min_count")
        if self.hash and self.min_count > 1:
            raise ValueError("min_count needs a vocabulary: remove it or hash")
        return self


class HistoryConfig(Section):
    columns: dict[str, str] = Field(min_length=1)
    """List columns, oldest event first, each with the id feature whose table it shares."""
    max_length: int = Field(50, ge=1, le=MAX_HISTORY_LENGTH)
    """How many of the newest events are kept."""


class Schema(Section):
    """Which columns a job reads, and what they mean."""

    data: DataConfig
    features: dict[str, Feature] = Field(min_length=1)
    histories: dict[str, HistoryConfig] = Field(min_length=1)

    def named(self, *kinds: str) -> list[str]:
        """The features of these kinds, in the job's order."""
        return [name for name, feature in self.features.items() if feature.kind in kinds]

    def fields(self, history: str) -> list[str]:
        """The features that make up an event of `history`."""
        return list(self.histories[history].columns.values())

    @model_validator(mode="after")
    def _columns_fit_together(self) -> Self:
        if self.data.label in self.features:
            raise ValueError(f"features.{self.data.label}: the label can't also be a feature")
        for name, history in self.histories.items():
            for column, feature in history.columns.items():
                place = f"histories.{name}.columns.{column}"
                if feature not in self.named("id"):
                    raise ValueError(f"{place}: {feature!r} is not among the id features {self.named('id')}")
                if self.fields(name).count(feature) > 1:
                    raise ValueError(f"{place}: a history takes one column for {feature!r}")
        return self
