"""A run folder: the job, its encoding, checkpoints and metrics."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import Prepared, cache_folder, fingerprint, prepare
from dinrec.trainer.job import Job, parse_job
from dinrec.trainer.storage import copy_folder, exclusive, is_local, location, remove, write_whole

FORMAT = 1

# The data's content is compared instead of its paths.
_PLACES = {"data": {"train", "valid", "test", "cache"}, "events": {"path", "items", "cache"}}
_MAY_CHANGE = _PLACES | {
    "embeddings": {"sharding", "memory", "cached_share"},
    "train": {
        "epochs",
        "max_steps",
        "patience",
        "checkpoint_every",
        "checkpoint_seconds",
        "compile",
        "cuda_graph",
        "strict",
        "timeout",
        "warm_start",
    },
}


class Run:
    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = location(folder)
        self.checkpoints = self.folder / "checkpoints"
        self._manifest, self._lock = self.folder / "run.json", self.folder / "lock"

    def job(self) -> Job:
        self._read_manifest()
        return parse_job((self.folder / "job.toml").read_text("utf-8"), self.folder / "job.toml")

    def encoding(self) -> Encoding:
        """It is memory-mapped, so that of a run at a URL is fetched into the cache first."""
        job, folder = self.job(), self.folder / "encoding"
        if not is_local(folder):
            folder = cache_folder(None) / "fetched" / fingerprint([str(folder), self._read_manifest()])
            if not folder.exists():
                folder.parent.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    copy_folder(self.folder / "encoding", Path(scratch, "draft"))
                    with suppress(OSError):  # another rank may have been quicker
                        Path(scratch, "draft").rename(folder)
        return Encoding(folder, job)

    def metrics(self) -> dict[str, Any]:
        self._read_manifest()
        if not (self.folder / "metrics.json").exists():
            raise UserError(f"{self.folder} has no metrics.json yet: its training has not finished")
        return json.loads((self.folder / "metrics.json").read_text())

    def check(self, job: Job, data: Prepared | None = None) -> None:
        """Refuse a folder that holds anything but an earlier start of this job, on this data."""
        if not self._manifest.exists():
            names = {path.name for path in self.folder.iterdir()} if self.folder.is_dir() else set()
            half_made = "lock" in names and names <= {"lock", "job.toml", ".job.toml", ".run.json"}
            if self.folder.is_file() or (names and not half_made):
                raise UserError(f"{self.folder} is not a run folder and is not empty; choose another --out")
            return
        if not self._has_checkpoints():
            return  # Nothing was learnt yet, so a corrected job may take the folder over.
        changes = _differences(*(j.model_dump(exclude=_MAY_CHANGE) for j in (self.job(), job)))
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
                write_whole(self.folder / "job.toml", job.to_toml())
                if not self._has_checkpoints():
                    write_whole(self._manifest, json.dumps({"format": FORMAT, "data": data.digests()}, indent=2))
                    remove(self.folder / "encoding")
                    copy_folder(data.encoding.folder, self.folder / "encoding")
            except BlockingIOError as error:
                raise UserError(f"{self.folder} is in use by a job that is still running") from error
            except OSError as error:
                raise UserError(f"{self.folder}: can't be written: {error.strerror or error}") from error
            yield

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        write_whole(self.folder / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")

    def _has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("step-*"))

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self._manifest.read_text())
        except (OSError, ValueError) as error:
            raise UserError(f"{self.folder} is not a run folder: it has no readable run.json") from error
        if manifest["format"] > FORMAT:
            raise UserError(f"{self.folder} has format {manifest['format']}, which needs a newer dinrec")
        return manifest


def prepare_job(job: Job) -> Prepared:
    """The job's data. With a warm start, its vocabularies and counts go on from the earlier run's."""
    if not job.train.warm_start:
        return prepare(job)

    def shape(job: Job) -> dict[str, Any]:
        features = {name: feature.model_dump(exclude={"min_count"}) for name, feature in job.all_features.items()}
        return {
            "features": features,
            "histories": {name: job.fields(name) for name in job.all_histories},
            "model": job.model.model_dump(exclude={"dpn": {"pretrain_epochs"}}),
            "embeddings": {"optimizer": job.embeddings.optimizer},
        }

    earlier = Run(job.train.warm_start)
    if changes := _differences(shape(earlier.job()), shape(job)):
        raise UserError(f"train.warm_start: {earlier.folder} has another model: {'; '.join(changes)}")
    return prepare(job, earlier.encoding())


def _differences(*settings: Mapping[str, Any]) -> list[str]:
    before, now = (dict(_dotted(each)) for each in settings)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    reordered = ["the order of its features or histories changed"] * (list(before) != list(now))
    return [f"{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in changed] or reordered


def _dotted(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
