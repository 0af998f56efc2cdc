"""The one-off pass over a job's files, and the cache that keeps its result."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from dinrec.inputs.config import Schema
from dinrec.inputs.encoding import Encoding, fit_encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.files import File, find
from dinrec.inputs.keys import scramble
from dinrec.inputs.parsing import Parsed, parse_files
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.samples import Samples
from dinrec.inputs.store import Store, write_store
from dinrec.inputs.vocabulary import UNSEEN

CACHE_VERSION = 1
log = logging.getLogger("dinrec")


@dataclass(frozen=True)
class Prepared:
    encoding: Encoding
    splits: dict[str, Store]
    """`train`, shuffled and without its zero-weight rows; `valid` and `test` if the job has them."""

    def digests(self) -> dict[str, str]:
        """Hashes of what a run learns from. They follow the content, not the files' names or dates."""
        encoding = xxhash.xxh3_64()
        for path in sorted(self.encoding.folder.iterdir()):
            with path.open("rb") as file:
                while block := file.read(1 << 22):
                    encoding.update(block)
        digests = {name: store.digest for name, store in self.splits.items() if name != "test"}
        return digests | {"train": digests["train"] + encoding.hexdigest()}


def prepare(schema: Schema) -> Prepared:
    """Encode the job's files, or reuse the cached result if neither they nor their meaning changed.

    Of several processes that share a cache, one does the work and the others wait for it.
    """
    data = schema.data
    splits = {"train": data.train, "valid": data.valid, "test": data.test}
    files = {name: find(paths) for name, paths in splits.items() if paths}
    cache = Path(data.cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dinrec"))
    home = cache / _hash([CACHE_VERSION, schema.model_dump(include=set(Schema.model_fields))])
    folder = home / _hash({name: [file.stamp() for file in found] for name, found in files.items()})
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            if not folder.exists():
                _rebuild(schema, files, folder)
            return Prepared(Encoding(folder / "encoding", schema), {name: Store(folder / name) for name in files})
    except OSError as error:
        raise UserError(f"data.cache: can't keep encoded data in {cache}: {error}") from error


def _rebuild(schema: Schema, files: dict[str, list[File]], folder: Path) -> None:
    log.info("Encoding the data into %s", folder.parent)
    draft = folder.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        encoding = fit_encoding(_training_rows(files["train"], schema), schema, draft / "encoding")
        for name in [name for name in files if name != "train"]:
            chunks = _not_empty(parse_files(files[name], schema), name, files[name])
            write_store(ahead(encoding.encode, chunks), draft / name)
        encoded = ahead(encoding.encode, _training_rows(files["train"], schema))
        in_file_order = write_store(_counting_unseen(encoded, encoding), draft / "unshuffled")
        write_store(in_file_order.shuffled(), draft / "train")
        shutil.rmtree(draft / "unshuffled")
        draft.rename(folder)
    finally:
        for stale in folder.parent.iterdir():
            if stale == draft or (stale.is_dir() and stale != folder and folder.exists()):
                shutil.rmtree(stale)


def _training_rows(files: Sequence[File], schema: Schema) -> Iterator[Parsed]:
    """A row of weight zero must change nothing, not even a count or a statistic, so it is left out here."""
    chunks = (
        Parsed(samples if samples.weight.all() else samples.take(np.flatnonzero(samples.weight)), keys)
        for samples, keys in parse_files(files, schema)
    )
    return _not_empty(chunks, "train", files)


def _not_empty(chunks: Iterator[Parsed], split: str, files: Sequence[File]) -> Iterator[Parsed]:
    for chunk in chunks:
        if chunk.samples.weight.any():
            return chain([chunk], chunks)
    raise UserError(f"data.{split}: {files[0].path} has no rows, or only rows of weight 0")


def _counting_unseen(chunks: Iterator[Samples], encoding: Encoding) -> Iterator[Samples]:
    """Pass the chunks on, and find the unseen rows' counts by hiding ids as one epoch would."""
    totals = dict.fromkeys(encoding.open_features, 0)
    start = 0
    for samples in chunks:
        yield samples
        encoding.hide(samples, scramble(np.arange(start, start + len(samples))))
        start += len(samples)
        for name in totals:
            holders = [
                np.flatnonzero(ids == UNSEEN)
                if lists is None
                else np.searchsorted(lists.offsets[1:], np.flatnonzero(ids == UNSEEN), side="right")
                for ids, lists in samples.lookups(name)
            ]
            totals[name] += len(np.unique(np.concatenate(holders)))
    for name, total in totals.items():
        encoding.vocabularies[name].record_unseen(total)


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
