"""The one-off pass over a job's files, and the cache that keeps its result."""

import fcntl
import logging
import os
import shutil
import weakref
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from filelock import FileLock

from dinrec.inputs.checks.findings import load_findings, refuse, save_findings
from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding, learnt_files
from dinrec.inputs.fields.fitting import Earlier, Fitting
from dinrec.inputs.reading.files import Data, File, as_table, find
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.storage.cache import cache_folder, fingerprint, identity_of
from dinrec.inputs.storage.checksums import Checksums, Damaged, digest_of, read_seal, seal, verify
from dinrec.inputs.storage.drafts import Draft, scratch_in
from dinrec.inputs.storage.split import Split
from dinrec.inputs.system.memory import reuse_small_blocks
from dinrec.inputs.system.workers import ALONE, WorkerLost, Workers

CACHE_VERSION = 5
log = logging.getLogger("dinrec")

_DIGEST, _IN_USE, _DRAFT = "encoding.digest", "in-use", "draft-"


@dataclass(frozen=True)
class Prepared:
    encoding: Encoding
    splits: dict[str, Split]
    """`train`, shuffled and without its zero-weight rows; `valid` and `test` if the job has them."""

    def digests(self) -> dict[str, str]:
        """Hashes of what a run learns from. They follow the content, not the files' names or dates."""
        digests = {name: split.digest for name, split in self.splits.items() if name != "test"}
        return digests | {"train": digests["train"] + self.encoding.folder.with_name(_DIGEST).read_text()}

    def encoding_checksums(self) -> Checksums:
        """For a copy of the encoding's folder."""
        checksums = read_seal(self.encoding.folder.parent).items()
        return {
            name.removeprefix("encoding/"): {"xxh3": entry["xxh3"]}
            for name, entry in checksums
            if name.startswith("encoding/")
        }


def prepare(schema: Schema, earlier: Earlier | None = None, workers: Workers = ALONE) -> Prepared:
    """Encode the job's files, or reuse the cached result if neither they nor their meaning changed.

    All `workers` make this call, and those that see the same cache share the work. Other jobs wait for them. What the
    checks found is kept with the result, so accepting it takes no second pass.
    """
    cache = cache_folder(schema.source.cache)
    meaning = schema.with_source(accept=[]).model_dump(mode="json", include=set(Schema.model_fields))
    home = cache / fingerprint([CACHE_VERSION, meaning])
    files, stamps = workers.on_leader(lambda: _find_files(schema))
    try:
        home.mkdir(parents=True, exist_ok=True)
        team = workers.team(identity_of(home)) if workers.size > 1 else workers
        with FileLock(home / "lock") if team.leads else nullcontext():
            folder = home / team.on_leader(lambda: _entry(home, stamps, earlier).name)
            if not team.on_leader(lambda: _is_whole(folder)):
                _rebuild(schema, files, folder, earlier, team)
            refuse(load_findings(folder), schema)
            encoding = Encoding(folder / "encoding", schema)
            weakref.finalize(encoding, os.close, _hold(folder, fcntl.LOCK_SH))
            return Prepared(encoding, source_of(schema).open_splits(folder, encoding))
    except OSError as error:
        raise UserError(f"can't keep encoded data in {cache}; set `cache` to another folder: {error}") from error


def _find_files(schema: Schema) -> tuple[dict[str, list[File]], str]:
    """With a name that changes whenever one of them does."""
    files = {key: find(paths) for key, paths in schema.source.paths().items()}
    return files, fingerprint({key: [file.stamp() for file in found] for key, found in files.items()})


def keep_table(table: Data, cache: str | None) -> str:
    """Save a table in the cache, named by its content, so that every rank and every later start can read it."""
    folder = cache_folder(cache) / "tables"
    with scratch_in(folder) as scratch:
        pq.write_table(as_table(table), draft := scratch / "table")
        path = folder / f"{digest_of([draft])}.parquet"
        if not path.exists() or digest_of([path]) != path.stem:
            draft.replace(path)
    return str(path)


def _entry(home: Path, stamps: str, earlier: Earlier | None) -> Path:
    """The folder for these files. A run that goes on can use the one that its encoding first came from."""
    if earlier and earlier.final:
        for path in home.glob(f"{stamps}-*/{_DIGEST}"):
            if path.read_bytes() == earlier.digest.encode():
                return path.parent
    return home / f"{stamps}-{fingerprint(earlier and [earlier.digest, earlier.final])}"


def _is_whole(folder: Path) -> bool:
    if not folder.exists():
        return False
    try:
        verify(folder, read_seal(folder))
    except Damaged:
        log.warning("%s is damaged or incomplete, and is made again.", folder)
        shutil.rmtree(folder)
        return False
    return True


def _rebuild(
    schema: Schema, files: dict[str, list[File]], folder: Path, earlier: Earlier | None, team: Workers
) -> None:
    """The draft is named for its files, and stays unless those have a mistake or the disk is full."""
    draft = folder.with_name(f"{_DRAFT}{folder.name}")
    if team.leads:
        log.info("%s the data into %s", "Going on encoding" if draft.exists() else "Encoding", folder.parent)
        for other in set(folder.parent.glob(f"{_DRAFT}*")) - {draft}:
            shutil.rmtree(other, ignore_errors=True)
    try:
        team.run(partial(_build, schema, files, draft, earlier), source_of(schema).most_workers(files))
    except (UserError, OSError) as error:
        if team.leads and not isinstance(error, WorkerLost):
            shutil.rmtree(draft, ignore_errors=True)
        raise
    team.on_leader(lambda: _publish(draft, folder))


def _build(schema: Schema, files: dict[str, list[File]], folder: Path, earlier: Earlier | None, team: Workers) -> None:
    files = team.on_leader(lambda: files)  # A forked worker can't use its parent's connections, and gets new ones so.
    reuse_small_blocks()
    draft = Draft(folder, team)
    fitting = Fitting(schema, folder / "encoding", draft.scratch, earlier)
    findings = source_of(schema).build(files, fitting, draft)

    def finish() -> None:
        save_findings(findings, folder)
        (folder / _DIGEST).write_text(digest_of(learnt_files(fitting.folder)))
        shutil.rmtree(draft.scratch)

    team.from_all(None)  # all are done with the scratch folder
    team.on_leader(finish)
    seal(folder, team)


def _publish(draft: Path, folder: Path) -> None:
    draft.rename(folder)
    for other in folder.parent.iterdir():
        if other.is_dir() and other != folder:
            with suppress(OSError):  # a job still uses it
                os.close(_hold(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(other)


def _hold(folder: Path, kind: int) -> int:
    """Lock an entry until the descriptor is closed. Its users share the lock, and only a sole holder removes it."""
    descriptor = os.open(folder / _IN_USE, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, kind)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
