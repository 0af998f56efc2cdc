"""The one statement of a model's inputs. The lookup, the tower, the export and the scorer all follow it.

It needs no torch, and an export holds it as JSON.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Vectors = TypeVar("Vectors")

FEATURES = "features"
"""The exported tower's input for what `InputSpec.arrange` gives first."""


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TableSet(_Frozen):
    """Tables of one width, with one for each feature."""

    name: str = Field(pattern=r"^([a-z][a-z0-9]*)?$")
    """Empty for the model's main tables. It becomes part of names in checkpoints and exports."""
    features: list[str] = Field(min_length=1)
    dim: int = Field(ge=4, multiple_of=4)

    @property
    def key(self) -> str:
        """Its name in a checkpoint."""
        return f"{self.name}_tables" if self.name else "tables"

    @property
    def width(self) -> int:
        return self.dim * len(self.features)


class InputNames(NamedTuple):
    """The exported tower's inputs for one history."""

    events: str
    present: str
    candidate: str
    own_events: str | None


class HistorySpec(_Frozen):
    name: str
    index: int
    """Its place among the model's histories."""
    fields: list[str]
    """The id features whose vectors, side by side, make up an event and also the candidate."""
    stored_fields: list[str]
    """Those that an event has whatever the candidate. Its age is not among them."""
    width: int
    """D, the floats in an event."""
    own_tables: TableSet | None = None
    """More tables for the same events, which only this history's encoder sees."""

    @property
    def input_names(self) -> InputNames:
        own_events = f"{self.own_tables.name}_events" if self.own_tables else None
        return InputNames(f"events_{self.index}", f"present_{self.index}", f"candidate_{self.index}", own_events)


class Columns(Protocol):
    """What a job's schema says of its features and histories."""

    @property
    def all_histories(self) -> Mapping[str, object]: ...
    def named(self, *kinds: str) -> list[str]: ...
    def fields(self, history: str) -> list[str]: ...
    def stored_fields(self, history: str) -> list[str]: ...


class InputSpec(_Frozen):
    tables: TableSet
    ids: list[str]
    bags: list[str]
    numbers: list[str]
    """Each comes as a scaled value and a flag for "missing"."""
    histories: list[HistorySpec]

    @classmethod
    def of(cls, columns: Columns, dim: int) -> Self:
        """Without the encoders' own tables."""
        histories = [
            HistorySpec(
                name=name,
                index=index,
                fields=columns.fields(name),
                stored_fields=columns.stored_fields(name),
                width=dim * len(columns.fields(name)),
            )
            for index, name in enumerate(columns.all_histories)
        ]
        tables = TableSet(name="", features=columns.named("id", "bag"), dim=dim)
        ids, bags, numbers = (columns.named(kind) for kind in ("id", "bag", "number"))
        return cls(tables=tables, ids=ids, bags=bags, numbers=numbers, histories=histories)

    def with_own_tables(self, declare: Callable[[HistorySpec], TableSet | None]) -> Self:
        histories = [history.model_copy(update={"own_tables": declare(history)}) for history in self.histories]
        return self.model_copy(update={"histories": histories})

    @property
    def table_sets(self) -> list[TableSet]:
        """The main tables, and then the encoders' own."""
        return [self.tables, *(history.own_tables for history in self.histories if history.own_tables)]

    @property
    def features_width(self) -> int:
        return self.tables.width + 2 * len(self.numbers)

    def table_file(self, tables: TableSet, feature: str) -> str:
        """Its path in an export. It is numbered, since a column's name may not be fit for a file."""
        prefix = f"{tables.name}-" if tables.name else ""
        return f"tables/{prefix}{self.tables.features.index(feature)}.safetensors"

    def arrange(
        self, vectors: Mapping[str, Vectors], numbers: Vectors, join: Callable[[list[Vectors]], Vectors]
    ) -> tuple[Vectors, list[Vectors]]:
        """The candidates' [B, F] features, and for each history the [B, D] candidates in an event's fields.

        `vectors` has [B, dim] for each id and bag, as tensors or as arrays, and `join` puts such side by side.
        """
        features = join([*(vectors[name] for name in (*self.ids, *self.bags)), numbers])
        candidates = [join([vectors[name] for name in history.fields]) for history in self.histories]
        return features, candidates
