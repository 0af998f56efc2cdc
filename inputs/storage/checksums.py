"""Checking that stored files are as they were written.

A small file is read at every check. A large one is read only if it was written to or copied since it last passed,
which the file system's own record of it shows.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import xxhash
from pydantic import TypeAdapter

from dinrec.inputs.errors import UserError
from dinrec.inputs.storage.cache import fingerprint, is_remembered, remember
from dinrec.inputs.system.workers import ALONE, Workers

SEAL = "checksums.json"
LARGE_BYTES = 4 << 20

Checksums = dict[str, dict[str, str]]
"""For each file's path in a folder, its `xxh3`, and for a large file the `stamp` that it had when it was written."""


class Damaged(UserError):
    """Something stored is not as it was written."""

    @classmethod
    def at(cls, path: Path) -> "Damaged":
        return cls(f"{path} is damaged or incomplete: it is not as dinrec wrote it. Restore it, or make it again.")


def digest_of(paths: Iterable[Path]) -> str:
    """Of the files' contents, joined."""
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(1 << 18))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                digest.update(buffer[:size])
    return digest.hexdigest()


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def seal(folder: Path, workers: Workers = ALONE, names: Sequence[str] | None = None) -> Checksums:
    """Add the checksums of these files, or of all, to a folder. Those that a folder within it has are taken over."""

    def known_and_unknown() -> tuple[Checksums, list[str]]:
        known: Checksums = {}
        for inner in (path.parent for path in folder.glob(f"*/{SEAL}")):
            known |= {f"{inner.name}/{name}": entry for name, entry in read_seal(inner).items()}
        wanted = names or [str(path.relative_to(folder)) for path in files_in(folder) if path.name != SEAL]
        return known, sorted(set(wanted) - set(known), key=lambda name: -(folder / name).stat().st_size)

    def entry(path: Path) -> dict[str, str]:
        return {"xxh3": digest_of([path])} | ({"stamp": _stamp([path])} if _is_large([path]) else {})

    checksums, unknown = workers.on_leader(known_and_unknown)
    for part in workers.each(lambda: {name: entry(folder / name) for name in unknown[workers.rank :: workers.size]}):
        checksums |= part
    workers.on_leader(lambda: (folder / SEAL).write_text(json.dumps(checksums, indent=2, sort_keys=True)))
    return checksums


def read_seal(folder: Path) -> Checksums:
    try:
        return TypeAdapter(Checksums).validate_json((folder / SEAL).read_bytes())
    except (OSError, ValueError) as error:
        raise Damaged.at(folder / SEAL) from error


def verify(folder: Path, checksums: Mapping[str, Mapping[str, str]]) -> None:
    if not checksums:
        raise Damaged.at(folder)
    for name, entry in checksums.items():
        verify_files(folder / name, [folder / name], entry.get("xxh3"), written_as=entry.get("stamp"))


def verify_files(
    place: Path,
    paths: Sequence[Path],
    expected: str | None,
    digest: Callable[[Sequence[Path]], str] = digest_of,
    written_as: str | None = None,
) -> None:
    """Blame `place` unless the files have the `expected` digest."""
    try:
        stamp, large = _stamp(paths), _is_large(paths)
        if large and (stamp == written_as or is_remembered("verified", stamp, expected)):
            return
        if digest(paths) != expected:
            raise Damaged.at(place)
    except FileNotFoundError as error:
        raise Damaged.at(place) from error
    except OSError as error:
        raise UserError(f"{place}: can't be read: {error.strerror or error}") from error
    if large:
        remember("verified", stamp, expected)


def _is_large(paths: Sequence[Path]) -> bool:
    return sum(path.stat().st_size for path in paths) > LARGE_BYTES


def _stamp(paths: Sequence[Path]) -> str:
    """A program can set a file's time of modification back, but not its time of change."""
    return fingerprint([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)])
