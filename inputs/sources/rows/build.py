"""Preparing impression rows: one pass to count, one to encode, a shuffle, and the checks."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.suites import check_chunk, check_impressions
from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.fitting import Fitting, sample_counts
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.reading.files import File
from dinrec.inputs.sources.rows.parsing import parse_files
from dinrec.inputs.storage.store import Store, write_store
from dinrec.inputs.system.prefetch import prefetched


def build_rows(schema: Schema, files: dict[str, list[File]], fitting: Fitting, folder: Path) -> list[Finding]:
    assert schema.data
    share = schema.data.share_histories
    findings: dict[str, Finding] = {}

    def checked(chunks: Iterator[Parsed], split: str, encoding: Encoding | None = None) -> Iterator[Parsed]:
        for parsed in chunks:
            for finding in check_chunk(parsed, schema, f"data.{split}", encoding):
                findings.setdefault(finding.name, finding)
            yield parsed

    chunks = checked(_training_rows(files["train"], schema), "train")
    for parsed, counts in prefetched(lambda p: (p, sample_counts(p)), chunks):
        fitting.add(parsed, counts)
    encoding = fitting.finish()
    for name in [name for name in files if name != "train"]:
        chunks = _not_empty(parse_files(files[name], schema), name, files[name])
        write_store(prefetched(encoding.encode, checked(chunks, name, encoding)), folder / name, find_requests=share)
    encoded = prefetched(encoding.encode, _training_rows(files["train"], schema))
    in_file_order = write_store(encoded, folder / "unshuffled", find_requests=share)
    fitting.count_unseen(in_file_order.in_order(), encoding)
    write_store(in_file_order.shuffled(), folder / "train")
    shutil.rmtree(folder / "unshuffled")
    stores = {name: Store(folder / name) for name in files}
    return [*check_impressions(stores, schema, encoding), *findings.values()]


def _training_rows(files: Sequence[File], schema: Schema) -> Iterator[Parsed]:
    """A row of weight zero must change nothing, not even a count or a statistic, so it is left out here."""
    chunks = (
        chunk
        if (weight := chunk.samples.weight).all()
        else chunk._replace(samples=chunk.samples.take(np.flatnonzero(weight)))
        for chunk in parse_files(files, schema)
    )
    return _not_empty(chunks, "train", files)


def _not_empty(chunks: Iterator[Parsed], split: str, files: Sequence[File]) -> Iterator[Parsed]:
    for chunk in chunks:
        if chunk.samples.weight.any():
            return chain([chunk], chunks)
    raise UserError(f"data.{split}: {files[0].path} has no rows, or only rows of weight 0")
