"""The one-off pass over a job's files, and the cache that keeps its result."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import xxhash
from filelock import FileLock

from dinrec.inputs.config import Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.events.split import open_splits
from dinrec.inputs.fitting import Fitting
from dinrec.inputs.impressions import build_impressions
from dinrec.inputs.reading.files import Data, File, as_table, find
from dinrec.inputs.split import Split
from dinrec.inputs.store import Store

CACHE_VERSION = 1
log = logging.getLogger("dinrec")


@dataclass(frozen=True)
class Prepared:
    encoding: Encoding
    splits: dict[str, Split]
    """`train`, shuffled and without its zero-weight rows; `valid` and `test` if the job has them."""

    def digests(self) -> dict[str, str]:
        """Hashes of what a run learns from. They follow the content, not the files' names or dates."""
        encoding = _digest(sorted(path for path in self.encoding.folder.rglob("*") if path.is_file()))
        digests = {name: split.digest for name, split in self.splits.items() if name != "test"}
        return digests | {"train": digests["train"] + encoding}


def prepare(schema: Schema, earlier: Encoding | None = None) -> Prepared:
    """Encode the job's files, or reuse the cached result if neither they nor their meaning changed.

    Of several processes that share a cache, one does the work and the others wait for it. With an `earlier`
    encoding, its ids and number scales stay, and its counts are added to.
    """
    keys = ("path", "items") if schema.events else ("train", "valid", "test")
    files = {key: find(paths) for key in keys if (paths := getattr(schema.source, key))}
    cache = cache_folder(schema.source.cache)
    home = cache / fingerprint([CACHE_VERSION, schema.model_dump(mode="json", include=set(Schema.model_fields))])
    stamps = {name: [file.stamp() for file in found] for name, found in files.items()}
    folder = home / fingerprint([stamps, earlier and _digest(sorted(earlier.folder.glob("*.*")))])
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            if not folder.exists():
                _rebuild(schema, files, folder, earlier)
            encoding = Encoding(folder / "encoding", schema)
            if schema.events:
                return Prepared(encoding, open_splits(folder, schema, encoding))
            return Prepared(encoding, {name: Store(folder / name) for name in files})
    except OSError as error:
        raise UserError(f"can't keep encoded data in {cache}; set `cache` to another folder: {error}") from error


def keep_table(table: Data, cache: str | None) -> str:
    """Save a table in the cache, named by its content, so that every rank and every later start can read it."""
    folder = cache_folder(cache) / "tables"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        pq.write_table(as_table(table), draft := Path(scratch, "table"))
        path = folder / f"{_digest([draft])}.parquet"
        if not path.exists():
            draft.replace(path)
    return str(path)


def cache_folder(chosen: str | None) -> Path:
    if chosen:
        return Path(chosen)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dinrec")
    with suppress(OSError):  # the first use reports it
        folder.mkdir(mode=0o700, parents=True)  # it holds the user's data
    return folder


def _rebuild(schema: Schema, files: dict[str, list[File]], folder: Path, earlier: Encoding | None) -> None:
    log.info("Encoding the data into %s", folder.parent)
    draft = folder.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        fitting = Fitting(schema, draft / "encoding", earlier)
        if schema.events:
            from dinrec.inputs.events.build import build_events  # only this needs DuckDB

            build_events(schema, files, fitting, draft)
        else:
            build_impressions(schema, files, fitting, draft)
        draft.rename(folder)
    finally:
        for stale in folder.parent.iterdir():
            if stale == draft or (stale.is_dir() and stale != folder and folder.exists()):
                shutil.rmtree(stale, ignore_errors=True)


def fingerprint(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def _digest(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()
