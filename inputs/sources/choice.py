"""Which source a job has."""

from dinrec.inputs.config import Schema
from dinrec.inputs.sources.events.source import EventSource
from dinrec.inputs.sources.rows.source import RowSource
from dinrec.inputs.sources.source import Source

_BY_SECTION: dict[str, type[Source]] = {"data": RowSource, "events": EventSource}


def source_of(schema: Schema) -> Source:
    return _BY_SECTION[schema.source.SECTION](schema)
