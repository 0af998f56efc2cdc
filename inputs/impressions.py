"""Preparing impression rows: one pass to count, one to encode, a shuffle, and the checks."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.suites import check_chunk, check_impressions
from dinrec.inputs.config import Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.fitting import Fitting, sample_counts
from dinrec.inputs.parsing import Parsed, parse_files
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.reading.files import File
from dinrec.inputs.store import Store, write_store


def build_impressions(schema: Schema, files: dict[str, list[File]], fitting: Fitting, folder: Path) -> list[Finding]:
    findings: dict[str, Finding] = {}

    def checked(chunks: Iterator[Parsed], split: str, encoding: Encoding | None = None) -> Iterator[Parsed]:
        for parsed in chunks:
            for finding in check_chunk(parsed, schema, f"data.{split}", encoding):
                findings.setdefault(finding.name, finding)
            yield parsed

    chunks = checked(_training_rows(files["train"], schema), "train")
    for parsed, counts in ahead(lambda p: (p, sample_counts(p)), chunks):
        fitting.add(parsed, counts)
    encoding = fitting.finish()
    for name in [name for name in files if name != "train"]:
        chunks = _not_empty(parse_files(files[name], schema), name, files[name])
        write_store(ahead(encoding.encode, checked(chunks, name, encoding)), folder / name)
    in_file_order = write_store(ahead(encoding.encode, _training_rows(files["train"], schema)), folder / "unshuffled")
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
