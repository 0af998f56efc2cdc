"""The job's `[data]`, `[events]`, `[features]` and `[histories]` sections."""

import codecs
from datetime import date
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

MAX_TABLE_ROWS = 2**31 - 1
MAX_LIST_LENGTH = 65_536
AGE, AGE_ROWS = "(age)", 128
"""The feature that `events.ages` adds."""

Check = Literal["foreign_ids", "padding", "leak", "one_class", "ignored_label", "overlap", "split"]
ACCEPT_ALL = "all"
_NAMED_SPLITS = ("last", "time", "none")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _named(column: str) -> str:
    if not column:
        raise ValueError("must name a column, found ''")
    return column


ColumnName = Annotated[str, AfterValidator(_named)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Paths = Annotated[Names, Field(min_length=1)]


class Section(BaseModel):
    """A part of a job. It takes no unknown key and converts no type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class SourceConfig(Section):
    """How files are read. Text files need these keys only where they are ambiguous."""

    SECTION: ClassVar[str]
    PATHS: ClassVar[tuple[str, ...]] = ()
    """The keys that name data files. The first is required."""

    columns: list[str] | None = None
    """The columns' names, for files without a header."""
    separator: str | None = Field(None, min_length=1, max_length=100)
    """What stands between columns; a comma, tab, semicolon, bar, `::` or Hive's ^A is found without it."""
    quoting: bool | None = None
    """False if quotes are ordinary characters, and true if cells in quotes may hold lines that look like rows."""
    list_separator: str | None = Field(None, min_length=1)
    """What stands between the ids of a list written as text."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, which settles numbers such as 1,234."""
    encoding: str = "utf-8"
    """The encoding of CSV files."""
    plain_ids: Names = []
    """Columns whose values are ids as they stand, though they look like slates, vectors or several values in one."""
    accept: Names = []
    """Findings of the [checks](checks.md) that are no fault in this data, such as `"leak:price"`, or `"all"`."""
    reading_format: Literal[1, 2] = 2
    """The rules by which values become ids. Runs and exports of dinrec 0.2 keep 1, which their vocabularies follow."""
    cache: str | None = None
    """The folder for encoded data; `dinrec` in the user's cache folder if unset."""

    def paths(self) -> dict[str, list[str]]:
        """Of the keys in `PATHS` that are set."""
        return {key: paths for key in self.PATHS if (paths := getattr(self, key))}

    @field_validator("separator")
    @classmethod
    def _within_a_line(cls, separator: str | None) -> str | None:
        if separator and set(separator) & set('\r\n"'):
            raise ValueError("a separator can't hold a line break or a double quote")
        return separator

    @field_validator("accept")
    @classmethod
    def _known_checks(cls, names: list[str]) -> list[str]:
        for name in names:
            check, _, subject = name.partition(":")
            if name != ACCEPT_ALL and not (check in get_args(Check) and subject):
                raise ValueError(
                    f"expected CHECK:NAME as the refusal gives it, with one of {', '.join(get_args(Check))}"
                )
        return names

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(str(error)) from error


class DataConfig(SourceConfig):
    SECTION = "data"
    PATHS = ("train", "valid", "test")

    train: Paths
    """Training rows: a file, folder, glob or URL, or a list of them, relative to the job file."""
    valid: Paths | None = None
    """Rows that choose the best checkpoint and stop training early."""
    test: Paths | None = None
    """Rows that the best checkpoint is measured on."""
    label: ColumnName
    """The column of 0s and 1s."""
    group: str | None = None
    """The column that GAUC groups by, usually the user. It need not be a feature."""
    weight: str | None = None
    """A column of weights, for the loss and the metrics."""
    kept_negatives: float = Field(1.0, gt=0, le=1)
    """The share of negatives that the training rows kept. Scores are corrected to what all rows would give."""
    share_histories: bool = True
    """Store equal histories of neighbouring rows once, and train those rows together. Runs of dinrec 0.3 keep false."""


class EventsConfig(SourceConfig):
    SECTION = "events"
    PATHS = ("path", "items")

    path: Paths
    """The log: a file, folder, glob or URL, or a list of them, relative to the job file."""
    user: ColumnName
    """The column of who acted."""
    item: ColumnName
    """The column of what they acted on."""
    time: str | None = None
    """The column of when, as numbers or dates; file order if unset."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February. Needed only if no date in the file settles it."""
    items: Paths | None = None
    """A table with a row per item, joined on the item column."""
    item_features: Names = []
    """Columns that describe the item, from `items` or the log. They are ids unless `[features]` says otherwise."""
    label: str | None = None
    """A column of 0s and 1s. The log then brings its own negatives, and only its 1s enter histories."""
    behaviour: str | None = None
    """The column of an event's type, such as view or purchase. It becomes a field of history events."""
    targets: list[str | int] | None = Field(None, min_length=1)
    """The behaviours to predict; all if unset. The others only enter histories."""
    ages: bool = False
    """Give each history event the time gap between it and the candidate as a field."""
    max_length: int = Field(50, ge=1, le=MAX_LIST_LENGTH)
    """How many of the newest events a history keeps."""
    split: Any = None
    """ "last", "time", "none", the time at which test begins, or the times at which valid and test begin. \
If unset, "time" for a log with `label` and `time`, and else "last"."""
    whole_slates: bool = True
    """Whether "last" holds out a user's events of one time together. Runs of dinrec 0.2 keep false."""
    negatives: int | None = Field(None, ge=1, le=1000)
    """Sampled negatives per event; 1 if unset. Not for logs with a label."""
    sampling: Literal["uniform", "popularity"] = "uniform"
    """How negatives are drawn from the items that the user never touched."""

    @property
    def samples_per_target(self) -> int:
        return 1 if self.label else 1 + (self.negatives or 1)

    @property
    def cuts(self) -> list[Any]:
        return [] if self.split in _NAMED_SPLITS else _listed(self.split)

    @property
    def splits_by_time(self) -> bool:
        return self.split not in ("last", "none")

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.split is None:
            # This way it doesn't count as set, and a run that goes on can keep the split that it began with.
            object.__setattr__(self, "split", "time" if self.label and self.time else "last")
        if self.label and self.negatives:
            raise ValueError("a log with a label has its own negatives; remove `negatives`")
        if self.targets and not self.behaviour:
            raise ValueError("`targets` needs `behaviour`, the column that holds them")
        if not self.time and (self.ages or self.splits_by_time):
            raise ValueError("`ages` and a split by time need `time`")
        if (
            len(self.cuts) > 2
            or self.split == []
            or not all(isinstance(c, str | int | float | date) for c in self.cuts)
        ):
            raise ValueError('`split` must be "last", "time", "none", or one or two dates or numbers')
        roles = [column for column in (self.user, self.item, self.time, self.label, self.behaviour) if column]
        if len(set(roles)) < len(roles):
            raise ValueError("user, item, time, label and behaviour must be different columns")
        return self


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
    max_length: int = Field(50, ge=1, le=MAX_LIST_LENGTH)
    """How many of the newest events are kept."""


class Schema(Section):
    """Which columns a job reads, and what they mean: either impression rows or an event log."""

    data: DataConfig | None = None
    events: EventsConfig | None = None
    features: dict[str, Feature] = {}
    histories: dict[str, HistoryConfig] = {}

    @property
    def source(self) -> DataConfig | EventsConfig:
        source = self.data or self.events
        assert source
        return source

    @property
    def validates(self) -> bool:
        """Whether some rows are set aside as valid."""
        if self.events:
            return self.events.split in ("last", "time") or len(self.events.cuts) == 2
        return bool(self.data and self.data.valid)

    @property
    def has_groups(self) -> bool:
        """Whether GAUC has something to group by."""
        return not self.data or bool(self.data.group)

    @property
    def kept_negatives(self) -> float:
        return self.data.kept_negatives if self.data else 1.0

    @cached_property
    def all_features(self) -> dict[str, Feature]:
        """The model's features: those declared, and those that an event log implies."""
        if not (events := self.events):
            return self.features
        implied = [events.item, *events.item_features, *filter(None, [events.behaviour])]
        ages = {AGE: Feature(kind="id", hash=AGE_ROWS)} if events.ages else {}
        return dict.fromkeys(implied, Feature(kind="id")) | self.features | ages

    @cached_property
    def all_histories(self) -> dict[str, HistoryConfig]:
        if not (events := self.events):
            return self.histories
        fields = [events.item, *events.item_features, events.behaviour, AGE]
        columns = {name: name for name in fields if name in self.named("id")}
        return {"events": HistoryConfig(columns=columns, max_length=events.max_length)}

    def with_source(self, **keys: Any) -> Self:
        """With these keys of `[data]` or `[events]` changed."""
        return self.model_copy(update={self.source.SECTION: self.source.model_copy(update=keys)})

    def without_paths(self) -> "Schema":
        """For an export, which travels. Paths and URLs would tell of the place that it came from."""
        required, *others = self.source.PATHS
        schema = self.with_source(cache=None, **dict.fromkeys(others), **{required: ["training data"]})
        return Schema.model_validate(schema.model_dump(include=set(Schema.model_fields), exclude_none=True))

    def in_reading_format(self, number: int) -> Self:
        return self.with_source(reading_format=number)

    def as_stored(self) -> Self:
        """A stored schema states every key that its release had. The later ones get what that release did."""
        stated = self.source.model_fields_set
        before: dict[str, Any] = {"reading_format": 1, "accept": [ACCEPT_ALL]}
        before["whole_slates" if self.events else "share_histories"] = False
        return self.with_source(**{key: value for key, value in before.items() if key not in stated})

    def named(self, *kinds: str) -> list[str]:
        """The features of these kinds, in the job's order."""
        return [name for name, feature in self.all_features.items() if feature.kind in kinds]

    def fields(self, history: str) -> list[str]:
        """The features that make up an event of `history`."""
        return list(self.all_histories[history].columns.values())

    def stored_fields(self, history: str) -> list[str]:
        """Those that an event has whatever the candidate."""
        return [name for name in self.fields(history) if name != AGE]

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        if self.events and (self.data or self.histories):
            raise ValueError("[events] takes the place of [data] and [histories]")
        if not self.events and not (self.data and self.features and self.histories):
            raise ValueError("a job needs [data], [features] and one of [histories], or else [events]")
        if (label := self.source.label) and label in self.all_features:
            raise ValueError(f"features.{label}: the label can't also be a feature")
        for name in filter(None, (self.events.item, self.events.behaviour) if self.events else ()):
            if name not in self.named("id"):
                raise ValueError(f'features.{name}: must have kind = "id"')
        for name, history in self.histories.items():
            for column, feature in history.columns.items():
                place = f"histories.{name}.columns.{column}"
                if feature not in self.named("id"):
                    raise ValueError(f"{place}: {feature!r} is not among the id features {self.named('id')}")
                if self.fields(name).count(feature) > 1:
                    raise ValueError(f"{place}: a history takes one column for {feature!r}")
        return self
