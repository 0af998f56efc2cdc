"""Noticing rows to score whose times are under another name than the log's.

Rows without a time see their user's newest events. For rows of the past, those include the very event to predict.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dinrec.inputs.config import EventsConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import Chunk, simplified
from dinrec.inputs.reading.dates import Clock
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.reading.stream import opened, read
from dinrec.inputs.sources.events.times import Times, TimeScale

_NAMED_LIKE_A_TIME = re.compile(r"(?i)time|date|stamp|(?<![a-z])(ts|dt|at|when|day)(?![a-z])")
_ROWS_LOOKED_AT = 1000
_SUSPECT_SHARE = 0.1


def refuse_renamed_times(file: File | InMemory, used: Sequence[str], config: EventsConfig, scale: TimeScale) -> None:
    """`used` are the columns that the model reads."""
    assert config.time
    with opened(file, used, config) as reader:
        names = {simplified(name): name for name in [*reader.names, *getattr(file, "partitions", {})]}
    if simplified(config.time) in names:
        return
    others = [name for key, name in names.items() if key not in map(simplified, used)]
    if not scale.per_second:  # plain numbers might be anything, so the name must speak of time too
        others = list(filter(_NAMED_LIKE_A_TIME.search, others))
    chunk = None
    with suppress(UserError):  # a bad value in a column that the model doesn't read is no reason to stop
        chunk = next(read([file], others, config), None) if others else None
    if chunk is None or not len(chunk.rows):
        return
    for name in others:
        if _share_within(chunk.piece(0, _ROWS_LOOKED_AT), name, scale) >= _SUSPECT_SHARE:
            raise UserError(
                f"{chunk.path}: there is no column {config.time!r}, but {name!r} holds times within the log's. "
                "Rename it, so that each row sees only earlier events, or remove it, to have rows see the newest."
            )


def _share_within(chunk: Chunk, column: str, scale: TimeScale) -> float:
    """Under whichever order of day and month fits better, and 0 for a column of anything but times."""
    shares = [0.0]
    for day_first in (True, False):
        with suppress(UserError):
            times, _ = scale.convert(Times.coarse(Clock(column, day_first, list)(chunk)))
            shares.append(float(np.mean((times.value >= scale.earliest) & (times.value <= scale.latest))))
    return max(shares)
