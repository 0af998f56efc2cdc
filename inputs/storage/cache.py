"""The cache folder, and names for what it keeps."""

import json
import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import xxhash


def cache_folder(chosen: str | None) -> Path:
    if chosen:
        return Path(chosen)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dinrec")
    with suppress(OSError):  # the first use reports it
        folder.mkdir(mode=0o700, parents=True)  # it holds the user's data
    return folder


def fingerprint(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def identity_of(folder: Path) -> str:
    """The same for all who see this very folder, and not for one of the same name on another machine's disk."""
    link = folder / "identity"
    with suppress(FileExistsError):
        link.symlink_to(uuid4().hex)  # it appears whole or not at all, also over NFS
    return str(link.readlink())


def remember(*fact: object) -> None:
    """Note a fact for later processes. Where the cache can't be written, they do without."""
    with suppress(OSError):
        _note(fact).parent.mkdir(exist_ok=True)
        _note(fact).touch()


def is_remembered(*fact: object) -> bool:
    with suppress(OSError):
        return _note(fact).exists()
    return False


def _note(fact: object) -> Path:
    return cache_folder(None) / "notes" / fingerprint(fact)
