"""A run folder: the job, its encoding, checkpoints and metrics."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import Prepared
from dinrec.trainer.job import Job, load_job

FORMAT = 1

_MAY_CHANGE = {
    "data": {"train", "valid", "test", "cache"},  # the data's content is compared instead of its paths
    "events": {"path", "items", "cache"},
    "embeddings": {"sharding"},
    "train": {"epochs", "max_steps", "patience", "checkpoint_every", "compile", "cuda_graph"},
}


class Run:
    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        self.checkpoints = self.folder / "checkpoints"
        self._manifest, self._lock = self.folder / "run.json", self.folder / "lock"

    def job(self) -> Job:
        self._read_manifest()
        return load_job(self.folder / "job.toml")

    def encoding(self, job: Job) -> Encoding:
        return Encoding(self.folder / "encoding", job)

    def check(self, job: Job, data: Prepared | None = None) -> None:
        """Refuse a folder that holds anything but an earlier start of this job, on this data."""
        if not self._manifest.exists():
            if (
                self.folder.exists()
                and not self._lock.exists()
                and (self.folder.is_file() or any(self.folder.iterdir()))
            ):
                raise UserError(f"{self.folder} is not a run folder and is not empty; choose another --out")
            return
        if not any(self.checkpoints.glob("step-*")):
            return  # Nothing was learnt yet, so a corrected job may take the folder over.
        before, now = (dict(_settings(j.model_dump(exclude=_MAY_CHANGE))) for j in (self.job(), job))
        changes = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in before | now
            if before.get(key) != now.get(key)
        ]
        if not changes and list(before) != list(now):
            changes = ["the order of its features or histories changed"]
        if not changes and data:
            old, new = self._read_manifest()["data"], data.digests()
            changes = [f"its {name} rows changed" for name in old | new if old.get(name) != new.get(name)]
        if changes:
            raise UserError(f"{self.folder} holds another job: {'; '.join(changes)}. Choose another --out.")

    @contextmanager
    def claim(self, job: Job, data: Prepared) -> Iterator[None]:
        """Hold the folder for this job, and set it up if it is new."""
        self.check(job)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            held = FileLock(self._lock, timeout=0).acquire()
        except Timeout as error:
            raise UserError(f"{self.folder} is in use by a job that is still running") from error
        except OSError as error:
            raise UserError(f"{self.folder}: can't be written: {error.strerror}") from error
        with held:
            self.check(job, data)
            self._write("job.toml", job.to_toml())
            if not any(self.checkpoints.glob("step-*")):
                shutil.rmtree(self.folder / "encoding", ignore_errors=True)
                shutil.copytree(data.encoding.folder, self.folder / "encoding", copy_function=_link_or_copy)
                self._write("run.json", json.dumps({"format": FORMAT, "data": data.digests()}, indent=2))
            yield

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._write("metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")

    def _write(self, name: str, text: str) -> None:
        draft = self.folder / f".{name}"
        draft.write_text(text, "utf-8")
        draft.replace(self.folder / name)

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self._manifest.read_text())
        except (OSError, ValueError) as error:
            raise UserError(f"{self.folder} is not a run folder: it has no readable run.json") from error
        if manifest["format"] > FORMAT:
            raise UserError(f"{self.folder} has format {manifest['format']}, which needs a newer dinrec")
        return manifest


def _link_or_copy(source: str, target: str) -> None:
    """The cache never changes a file, so a run can share it where both are on one disk."""
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def _settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
