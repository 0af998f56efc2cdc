"""Folders for unfinished work."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock
from pydantic import BaseModel

from dinrec.inputs.errors import UserError
from dinrec.inputs.system.limits import boot_id
from dinrec.inputs.system.workers import Abandoned, Workers

_PREFIX = ".dinrec-draft-"
_SECONDS_BETWEEN_LOOKS = 0.2

T = TypeVar("T")
Content = TypeVar("Content", bound=BaseModel)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, from which a finished draft can be renamed into place.

    It outlasts a killed process only until the next one comes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for lock in list(folder.glob(f"{_PREFIX}*/lock")):
        with suppress(OSError), FileLock(lock, timeout=0):  # a timeout means that its owner lives
            shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as name, FileLock(Path(name, "lock")):
        yield Path(name)


class Draft:
    """A folder that workers fill together. After a kill, the next start finds it as it was.

    A machine that crashes loses what it had not yet written to its disk. So the work of one machine counts only until
    that machine starts again, and several machines, which can't tell, `settle` their files before they record them.
    """

    def __init__(self, folder: Path, workers: Workers) -> None:
        self.folder, self.scratch, self.workers = folder, folder / "scratch", workers
        """`scratch` is for what the result doesn't keep."""
        machines = set(workers.from_all(boot_id()))
        self._settles = len(machines) > 1
        self._next_look = 0.0
        workers.on_leader(self._open)

    def _open(self) -> None:
        marker, settled = self.scratch / "written-by", "several machines"
        if not (marker.exists() and marker.read_text() in (settled, boot_id())):
            shutil.rmtree(self.folder, ignore_errors=True)
        self.scratch.mkdir(parents=True, exist_ok=True)
        (self.scratch / "failed").unlink(missing_ok=True)
        self.settle()
        marker.write_text(settled if self._settles else boot_id())

    def clear(self) -> None:
        """Forget an earlier start. For the leader alone."""
        shutil.rmtree(self.folder)
        self.scratch.mkdir(parents=True)

    def settle(self, path: Path | None = None) -> None:
        """Make this file, or else all, outlast a crash."""
        if self._settles and path:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        elif self._settles:
            os.sync()

    def record(self, name: str, kind: type[Content]) -> "Record[Content]":
        return Record(self, self.scratch / f"{name}.json", kind)

    def remove(self, files: Sequence[str]) -> None:
        """All workers name the same files of `scratch`, and each removes some."""
        for file in files[self.workers.rank :: self.workers.size]:
            (self.scratch / file).unlink(missing_ok=True)

    def each_until_one_fails(self, work: Callable[[], T]) -> list[T]:
        """Like `Workers.each`, for long work that calls `give_up_if_one_failed` as it goes."""

        def telling_others() -> T:
            try:
                return work()
            except (UserError, OSError):
                with suppress(OSError):
                    (self.scratch / "failed").touch()
                raise

        return self.workers.each(telling_others)

    def give_up_if_one_failed(self) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            if (self.scratch / "failed").exists():
                raise Abandoned


class Record(Generic[Content]):
    """A note of finished work in a draft. All workers load and save it together."""

    def __init__(self, draft: Draft, path: Path, kind: type[Content]) -> None:
        self._draft, self._path, self._kind = draft, path, kind

    def load(self) -> Content | None:
        text = self._draft.workers.on_leader(lambda: self._path.read_text() if self._path.exists() else None)
        return None if text is None else self._kind.model_validate_json(text)

    def save(self, content: Content) -> None:
        self._draft.workers.each(self._draft.settle)
        self._draft.workers.on_leader(lambda: self._write(content))

    def _write(self, content: Content) -> None:
        unfinished = self._path.with_suffix(".part")
        unfinished.write_text(content.model_dump_json())
        self._draft.settle(unfinished)
        unfinished.replace(self._path)
