"""Where a run lives: on a disk, or at any URL that fsspec can write to."""

import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import cast
from uuid import uuid4

from filelock import FileLock, Timeout
from upath import UPath

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.files import is_url

LEASE_SECONDS = 5.0


def location(where: str | PathLike[str]) -> Path:
    if not is_url(text := str(where).removeprefix("file://")):
        return Path(text)
    try:
        (url := UPath(text, use_listings_cache=False)).fs  # noqa: B018
    except (ImportError, ValueError) as error:
        raise UserError(f"{text}: {error}") from error
    return cast(Path, url)


def is_local(path: Path) -> bool:
    return not isinstance(path, UPath)


def read_range(path: Path, start: int, length: int) -> bytes:
    """Only these bytes. A file opened at a URL would read far ahead, on S3 by 50 MB."""
    if isinstance(path, UPath):
        return path.fs.cat_file(path.path, start=start, end=start + length)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part. An object store's writes are like that already."""
    if not is_local(path):
        path.write_text(text, "utf-8")
        return
    with (draft := path.with_name(f".{path.name}")).open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def remove(folder: Path, first: str | None = None) -> None:
    with suppress(FileNotFoundError):
        if first:
            (folder / first).unlink(missing_ok=True)
        if isinstance(folder, UPath):
            folder.fs.rm(folder.path, recursive=True)
        else:
            shutil.rmtree(folder)


def copy_folder(source: Path, target: Path, without: Collection[str] = ()) -> None:
    """Real copies. With links, writing to one folder would change the other."""
    for file in (path for path in source.rglob("*") if path.is_file()):
        parts = file.parts[len(source.parts) :]
        if parts[0] in without:
            continue
        if is_local(copy := target.joinpath(*parts)):
            copy.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as reading, copy.open("wb") as writing:
            shutil.copyfileobj(reading, writing, 1 << 22)


@contextmanager
def exclusive(lock: Path) -> Iterator[None]:
    """Hold `lock`, or raise BlockingIOError. A holder that was killed holds nothing."""
    if not is_local(lock):
        with _leased(lock):
            yield
        return
    try:
        held = FileLock(lock, timeout=1).acquire()
    except Timeout as error:
        raise BlockingIOError from error
    with held:
        yield


@contextmanager
def _leased(lock: Path) -> Iterator[None]:
    """An object store has no locks. The holder keeps rewriting the file, and a newcomer watches for that."""

    def changes_within(seconds: float) -> bool:
        before = lock.read_text()
        time.sleep(seconds)
        return lock.exists() and lock.read_text() != before

    def renew() -> None:
        while not done.wait(LEASE_SECONDS):
            with suppress(OSError):
                lock.write_text(uuid4().hex)

    if lock.exists() and changes_within(3 * LEASE_SECONDS):
        raise BlockingIOError
    lock.write_text(mine := uuid4().hex)
    time.sleep(LEASE_SECONDS / 5)  # of two that came at once, the later write wins
    if lock.read_text() != mine:
        raise BlockingIOError
    done, renewer = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        lock.unlink(missing_ok=True)
