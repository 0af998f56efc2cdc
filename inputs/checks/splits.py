"""A split of an event log that leaves next to nothing to train on or to measure."""

from collections.abc import Iterator

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.config import EventsConfig
from dinrec.inputs.samples import Samples
from dinrec.inputs.storage.store import Store

_LEAST_EVENTS = 100
_FEW_TARGETS, _MANY_TARGETS = 10, 1000
_ROWS_FOR_GROUPS = 1 << 18


def poor_splits(stores: dict[str, Store], config: EventsConfig, events: int) -> Iterator[Finding]:
    """`events` counts those of the log that have a behaviour to predict."""
    if config.split == "none":
        return
    train = len(stores["train"])
    held_out = sum(map(len, stores.values())) - train
    if events >= _LEAST_EVENTS and (10 * train < held_out or (train < _FEW_TARGETS and 20 * train < events)):
        cause = f"Check the column {config.user!r}: most users have too few events" if config.split == "last" else ""
        message = (
            f"events.split: only {train:,} of {events:,} events are left to train on, and {held_out:,} are held out. "
            + (f'{cause} for "last", which holds out the last two slates of each.' if cause else "Cut the log later.")
        )
        yield Finding("split", "train", message)
    promised = ["test"] if len(set(map(str, config.cuts))) == 1 else ["valid", "test"]
    for name in promised:
        count = len(stores.get(name, ()))
        if count < _FEW_TARGETS if train >= _MANY_TARGETS else not count and events >= _LEAST_EVENTS:
            message = (
                f"events.split: {name} has {count} of {events:,} events, too few to measure. Cut the log elsewhere."
            )
            yield Finding("split", name, message)
    if config.label and config.time and config.split == "last":
        test = stores["test"].samples
        if len(test) >= _LEAST_EVENTS and not _has_mixed_user(test) and _has_mixed_user(stores["train"].samples):
            message = (
                f'events.split: "last" leaves no user with both values of {config.label!r} among the {len(test):,} '
                'test rows, so there is no GAUC to measure. Use split = "time".'
            )
            yield Finding("split", "test", message)


def _has_mixed_user(samples: Samples) -> bool:
    users, label = samples.group[:_ROWS_FOR_GROUPS], samples.label[:_ROWS_FOR_GROUPS]
    return bool(np.isin(users[label == 1], users[label == 0]).any())
