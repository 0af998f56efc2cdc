"""Folders for unfinished work, which outlast a killed process only until the next one comes."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".dinrec-draft-"


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, from which a finished draft can be renamed into place."""
    folder.mkdir(parents=True, exist_ok=True)
    for lock in list(folder.glob(f"{_PREFIX}*/lock")):
        with suppress(OSError), FileLock(lock, timeout=0):  # a timeout means that its owner lives
            shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as name, FileLock(Path(name, "lock")):
        yield Path(name)
