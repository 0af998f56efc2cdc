"""A run's checkpoints: publishing, pruning, and finding the newest or best one that is intact."""

import hashlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash
from pydantic import BaseModel
from torch.distributed.checkpoint.api import CheckpointException

from dinrec.inputs.errors import UserError
from dinrec.trainer.distributed.ranks import Ranks
from dinrec.trainer.run.checkpoint.reading import Checkpoint
from dinrec.trainer.run.checkpoint.writing import Snapshot
from dinrec.trainer.run.formats import FORMAT
from dinrec.trainer.run.progress import Progress
from dinrec.trainer.run.storage import is_local, remove, write_whole

log = logging.getLogger("dinrec")

MARKER = "checkpoint.json"
_KEEP_LAST = 2


class _Marker(BaseModel):
    format: int = 2
    """A run that a later release went on with has checkpoints of several. Formats 1 and 2 are alike here."""
    progress: Progress
    checksums: dict[str, str]


class Checkpoints:
    """A checkpoint counts once its marker is there, which is written last and removed first."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self.ranks = folder, ranks
        self._writers = ranks.for_another_thread()  # the background's messages must not mix with training's
        self._thread = ThreadPoolExecutor(1, "dinrec-checkpoint")
        self._saving: Future[None] | None = None
        self._last_written = time.monotonic()

    def save(self, snapshot: Snapshot, progress: Progress, stage: str) -> None:
        """Start writing. The last one must be `wait`ed for first."""
        final = self._of_step(progress.steps["train"])
        if stage == "pretrain":
            final = final.with_name(f"{final.name}-pretrain-{progress.steps['pretrain']:09}")
        self._saving = self._thread.submit(self._write, snapshot, progress.model_copy(deep=True), final)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        try:
            if saving:
                saving.result()
        except (CheckpointException, OSError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            raise UserError(
                f"{self.folder}: a checkpoint can't be written: {cause.__context__ or cause}. "
                "Earlier ones are intact, and the same command goes on from the last."
            ) from error

    def idle_seconds(self) -> float:
        """How long no checkpoint has been in the writing."""
        if self._saving and not self._saving.done():
            return 0
        return time.monotonic() - self._last_written

    def latest(self) -> tuple[Checkpoint, Progress] | None:
        """None if there is none. It is an error if all are damaged: starting over would overwrite them."""
        paths = self.ranks.from_leader(lambda: sorted(self.folder.glob("step-*"), reverse=True))
        if newest := next(self._intact(paths), None):
            return newest
        if self.ranks.from_leader(lambda: any(is_local(path) or (path / MARKER).exists() for path in paths)):
            raise UserError(f"{self.folder}: every checkpoint is damaged")
        return None

    def newest(self) -> tuple[Checkpoint, Progress]:
        """Like `latest`, where there must be one."""
        if not (latest := self.latest()):
            raise UserError(f"{self.folder.parent} has no checkpoint yet")
        return latest

    def best(self, latest: tuple[Checkpoint, Progress] | None = None) -> tuple[Checkpoint, Progress]:
        """The checkpoint that validated best, or without validation the last."""
        latest = latest or self.newest()
        ranked = [self._of_step(validation.step) for validation in latest[1].ranked()]
        if ranked[:1] != [latest[0].folder]:
            kept = self.ranks.from_leader(lambda: [path for path in ranked if path.exists()])
            return next(self._intact(kept), latest)
        return latest

    def _of_step(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"

    def _write(self, snapshot: Snapshot, progress: Progress, final: Path) -> None:
        # A disk can also rename a folder at once, so there no half-written one ever has a step's name.
        draft = self.folder / "draft" if is_local(self.folder) else final
        self._writers.from_leader(lambda: remove(draft, first=MARKER))
        try:
            checksums = self._writers.from_all(snapshot.write(draft, self._writers.host))
        except CheckpointException:
            self._writers.from_leader(lambda: remove(draft))  # the disk may be full
            raise
        of_all_ranks = {name: checksum for part in checksums for name, checksum in part.items()}
        marker = _Marker(format=FORMAT, progress=progress, checksums=of_all_ranks)
        self._writers.from_leader(lambda: self._publish(marker, draft, final))
        self._last_written = time.monotonic()

    def _publish(self, marker: _Marker, draft: Path, final: Path) -> None:
        write_whole(draft / MARKER, marker.model_dump_json(indent=2))
        if draft != final:
            self._replace(final, draft)
        earlier = [path for path in sorted(self.folder.glob("step-*")) if path.name <= final.name]
        for old in set(earlier[:-_KEEP_LAST]) - set(map(self._of_step, marker.progress.steps_to_keep())):
            remove(old.rename(draft) if draft != final else old, first=MARKER)

    def _replace(self, final: Path, draft: Path) -> None:
        """The step may have a checkpoint already: a damaged one, or one that lacks its validation."""
        replaced = self.folder / "replaced"
        remove(replaced)
        if final.exists():
            final.rename(replaced)
        draft.rename(final)
        remove(replaced)

    def _intact(self, paths: list[Path]) -> Iterator[tuple[Checkpoint, Progress]]:
        """The ranks share out the files to check."""
        for path in paths:
            marker, damaged = None, True
            try:
                marker = _Marker.model_validate_json((path / MARKER).read_text())
                mine = sorted(marker.checksums.items())[self.ranks.rank :: self.ranks.size]
                damaged = any(_checksum(path / name) != expected for name, expected in mine)
            except (FileNotFoundError, ValueError):
                pass
            if not self.ranks.on_any_rank(damaged) and marker:
                yield Checkpoint(path, marker.format), marker.progress
            elif self.ranks.leads:
                log.warning("%s is damaged or incomplete, and is passed over.", path)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
