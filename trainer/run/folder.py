"""A run folder: the job, its encoding, checkpoints and metrics."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding, learnt_files
from dinrec.inputs.fields.fitting import Earlier
from dinrec.inputs.prepare import Prepared, prepare
from dinrec.inputs.storage.cache import cache_folder, fingerprint
from dinrec.inputs.storage.checksums import Damaged, verify, verify_files
from dinrec.inputs.storage.drafts import scratch_in
from dinrec.inputs.system.workers import ALONE, Workers
from dinrec.trainer.job.changes import changes_for_resume, changes_for_warm_start, with_stored_values
from dinrec.trainer.job.config import Job
from dinrec.trainer.job.loading import parse_job
from dinrec.trainer.run.formats import FORMAT
from dinrec.trainer.run.storage import copy_folder, exclusive, is_local, location, remove, write_whole


class Run:
    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = location(folder)
        self.checkpoints = self.folder / "checkpoints"
        self._manifest, self._lock = self.folder / "run.json", self.folder / "lock"

    def job(self) -> Job:
        manifest, path = self._read_manifest(), self.folder / "job.toml"
        try:
            job = parse_job(path.read_text("utf-8"), path).as_stored()
        except (OSError, UnicodeError) as error:
            raise Damaged.at(path) from error
        if "job" in manifest and (changes := changes_for_resume(parse_job(manifest["job"], path).as_stored(), job)):
            raise Damaged(f"{path} is damaged or was edited: {'; '.join(changes)}")
        return job

    def continuing(self, job: Job) -> Job:
        """The job, with what it takes over: this run's stored values, or its warm start's way of reading ids."""
        if self._manifest.exists() and self._has_checkpoints():
            return with_stored_values(job, self.job())
        if job.train.warm_start:
            return job.in_reading_format(Run(job.train.warm_start).job().source.reading_format)
        return job

    def encoding(self) -> Encoding:
        """It is memory-mapped, so that of a run at a URL is fetched into the cache first."""
        job, folder = self.job(), self.folder / "encoding"
        if is_local(folder):
            self._verify_encoding(folder)
        return Encoding(folder if is_local(folder) else self._fetch_encoding(), job)

    def as_earlier(self, final: bool = False) -> Earlier:
        return Earlier(self.encoding(), self._encoding_digest(), final)

    def needs_own_encoding(self) -> bool:
        """Whether the job's data alone may not give the encoding that its checkpoints go with.

        That of a warm start came from another run too. Format 1 read an event log's times less exactly, and formats
        1 and 2 could round the scales of rows' numbers otherwise.
        """
        if not (self._manifest.exists() and self._has_checkpoints()):
            return False
        job, manifest = self.job(), self._read_manifest()
        folder = self.folder / "encoding"
        if manifest["format"] < 3 and job.data and (not is_local(folder) or self._is_whole(folder)):
            return True
        if manifest["format"] == 1:
            return bool(job.train.warm_start or job.events)
        return bool(parse_job(manifest["job"], self._manifest).train.warm_start)

    def metrics(self) -> dict[str, Any]:
        self._read_manifest()
        if not (self.folder / "metrics.json").exists():
            raise UserError(f"{self.folder} has no metrics.json yet: its training has not finished")
        try:
            return json.loads((self.folder / "metrics.json").read_text())
        except ValueError as error:
            raise Damaged.at(self.folder / "metrics.json") from error

    def finished_after(self, steps: Mapping[str, int]) -> bool:
        """Whether training came to its end once it had taken these steps. A later start may have gone on from there."""
        if not (self.folder / "metrics.json").exists():
            return False
        ended = self.metrics()["train"]
        return bool(ended["steps"] >= steps["train"] and ended["pretrain_steps"] >= steps["pretrain"])

    def check(self, job: Job, data: Prepared | None = None) -> None:
        """Refuse a folder that holds anything but an earlier start of this job, on this data."""
        if not self._manifest.exists():
            names = {path.name for path in self.folder.iterdir()} if self.folder.is_dir() else set()
            half_made = "lock" in names and names <= {"lock", "job.toml", ".job.toml", ".run.json"}
            if self.folder.is_file() or (names and not half_made):
                raise UserError(f"{self.folder} is not a run folder and is not empty; choose another --out")
            return
        self._read_manifest()  # other programs have a run.json too
        if not self._has_checkpoints():
            return  # Nothing was learnt yet, so a corrected job may take the folder over.
        changes = changes_for_resume(self.job(), job)
        if not changes and data:
            old, new = self._read_manifest()["data"], data.digests()
            changes = [f"its {name} rows changed" for name in old | new if old.get(name) != new.get(name)]
        if changes:
            raise UserError(f"{self.folder} holds another job: {'; '.join(changes)}. Choose another --out.")

    @contextmanager
    def claim(self, job: Job, data: Prepared) -> Iterator[None]:
        """Hold the folder for this job, and set it up if it is new."""
        self.check(job)
        with ExitStack() as held:
            try:
                if is_local(self.folder):
                    self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(exclusive(self._lock))
                self.check(job, data)
                write_whole(self.folder / "job.toml", job.completed().to_toml())
                if not self._has_checkpoints():
                    self._set_up(job, data)
                elif is_local(self.folder) and not self._is_whole(self.folder / "encoding"):
                    self._copy_encoding(data)
            except BlockingIOError as error:
                raise UserError(f"{self.folder} is in use by a job that is still running") from error
            except OSError as error:
                raise UserError(f"{self.folder}: can't be written: {error.strerror or error}") from error
            yield

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        write_whole(self.folder / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")

    def _set_up(self, job: Job, data: Prepared) -> None:
        manifest = {
            "format": FORMAT,
            "data": data.digests(),
            "job": job.completed().to_toml(),
            "encoding": data.encoding_checksums(),
        }
        write_whole(self._manifest, json.dumps(manifest, indent=2))
        self._copy_encoding(data)

    def _copy_encoding(self, data: Prepared) -> None:
        remove(folder := self.folder / "encoding")
        copy_folder(data.encoding.folder, folder)
        if is_local(folder):
            self._verify_encoding(folder)
        elif not (folder / "encoding.json").exists():
            raise Damaged.at(data.encoding.folder)

    def _fetch_encoding(self) -> Path:
        source = self.folder / "encoding"
        folder = cache_folder(None) / "fetched" / fingerprint([str(source), self._read_manifest()])
        if folder.exists() and not self._is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            with scratch_in(folder.parent) as scratch:
                copy_folder(source, scratch / "draft")
                if not self._is_whole(scratch / "draft"):
                    raise Damaged.at(source)
                with suppress(OSError):  # another rank may have been quicker
                    (scratch / "draft").rename(folder)
        return folder

    def _verify_encoding(self, folder: Path) -> None:
        manifest = self._read_manifest()
        if manifest["format"] == 1:
            verify_files(folder, learnt_files(folder), self._encoding_digest())
        else:
            verify(folder, manifest.get("encoding", {}))

    def _is_whole(self, encoding: Path) -> bool:
        try:
            self._verify_encoding(encoding)
        except Damaged:
            return False
        return True

    def _encoding_digest(self) -> str:
        """`Prepared.digests` puts it after that of the training rows."""
        return self._read_manifest()["data"]["train"][-16:]

    def _has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("step-*"))

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self._manifest.read_text())
            if manifest["format"] > FORMAT:
                raise UserError(f"{self.folder} has format {manifest['format']}, which needs a newer dinrec")
            if not isinstance(manifest["data"]["train"], str):
                raise TypeError("the digest of the training rows is no text")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder} is not a run folder: it has no readable run.json") from error
        return manifest


def prepare_job(job: Job, run: Run | None = None, workers: Workers = ALONE) -> Prepared:
    """The job's data. With a warm start, its vocabularies and counts go on from the earlier run's.

    Once the job's own `run` has a checkpoint, it needs no other run.
    """
    if run and run.needs_own_encoding():
        return prepare(job, run.as_earlier(final=True), workers)
    if not job.train.warm_start:
        return prepare(job, None, workers)
    earlier = Run(job.train.warm_start)
    if changes := changes_for_warm_start(earlier.job(), job):
        raise UserError(f"train.warm_start: {earlier.folder} has another model: {'; '.join(changes)}")
    return prepare(job.in_reading_format(earlier.job().source.reading_format), earlier.as_earlier(), workers)
