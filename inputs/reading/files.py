"""Finding the files that a job names."""

import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import fsspec
import pyarrow as pa
import xxhash

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.lakes import refuse_lake_tables
from dinrec.inputs.reading.tables import as_table, is_table

Data = Any
"""A path, folder, glob or URL, a list of them, an Arrow table or a DataFrame."""

PARQUET_MAGIC = b"PAR1"
_HTTP_VERSIONS = ("ETag", "Last-Modified", "Content-MD5", "Digest")


class RowGroups(NamedTuple):
    """Some row groups of a Parquet file."""

    numbers: range
    first_row: int
    size: int


@dataclass(frozen=True)
class File:
    system: fsspec.AbstractFileSystem
    path: str
    partitions: dict[str, str | None] = field(default_factory=dict)
    """The columns that Hive keeps in folder names, such as day=2024-01-31."""
    member: str | None = None
    """The file's name within the zip archive at `path`."""
    listed: int = 0
    """Its place if names are compared letter by letter, as reading format 1 does."""
    part: RowGroups | None = None
    """If only this much of it is to be read."""

    @property
    def name(self) -> str:
        return f"{self.path} ({self.member})" if self.member else self.path

    @cached_property
    def size(self) -> int:
        """In bytes, as it is stored; 1 if a server doesn't say."""
        return self.part.size if self.part else self.system.size(self.path) or 1

    def is_plain_parquet(self) -> bool:
        """Whether a part of it can be read without unpacking the whole."""
        with suppress(OSError), self.system.open(self.path, "rb") as stream:  # reading it will say what is wrong
            return bool(stream.seekable() and stream.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC)
        return False

    def stamp(self) -> str:
        """A value that changes whenever the file does."""
        if not _is_http(self.system):
            return f"{self.name} {self.system.ukey(self.path)}"
        # fsspec takes a web address for a file that never changes.
        digest = xxhash.xxh3_64()
        try:
            info = self.system.info(self.path)
            versions = [info[header] for header in _HTTP_VERSIONS if header in info]
            with self.system.open(self.path, "rb", block_size=0) as stream:
                while block := stream.read(1 << 16):
                    digest.update(block)
                    # A date misses changes within a second, so the file's start counts as well.
                    if versions:
                        break
        except OSError as error:
            raise UserError(f"{self.path}: can't be read: {error}") from error
        return f"{self.name} {info['size']} {versions} {digest.hexdigest()}"

    @contextmanager
    def open(self, watch: Callable[[IO[bytes]], None] | None = None) -> Iterator[IO[bytes]]:
        """Decompressed, if the name ends in .gz, .bz2, .xz, .zst or .zip. `watch` gets the stored stream."""
        with ExitStack() as stack:
            stream = stack.enter_context(self.system.open(self.path, "rb"))
            if watch:
                watch(stream)
            if self.member:
                stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
            yield _decompressed(stream, self.member or self.path)


@dataclass(frozen=True)
class InMemory:
    table: pa.Table
    path: str = "the table"
    size: int = 1
    part: None = None

    @property
    def name(self) -> str:
        return self.path


def is_url(name: str) -> bool:
    return bool(re.match(r"\w+(://|::)", name))


def full_name(pattern: str, folder: Path = Path()) -> str:
    """A URL as it is, and a path as an absolute one."""
    if is_url(pattern := pattern.removeprefix("file://")):
        return pattern
    path = Path(pattern).expanduser()
    path = path if path.is_absolute() else folder / path
    return str(path.parent.resolve() / path.name)  # a link keeps its name, which may tell its compression


def files_of(data: Data) -> Sequence[File | InMemory]:
    """The files that `data` names. It may also be a mapping of columns, or a list of rows that are mappings."""
    if is_table(data) or isinstance(data, Mapping):
        return [InMemory(as_table(data))]
    entries = list(data) if isinstance(data, Iterable) and not isinstance(data, str) else [data]
    if all(isinstance(entry, str | PathLike) for entry in entries):
        return find(list(map(fspath, entries)))
    if all(isinstance(entry, Mapping) for entry in entries):
        return [InMemory(as_table(entries))]
    raise UserError(f"expected paths, an Arrow table or a DataFrame, found {type(data).__name__}")


def find(patterns: Sequence[str]) -> list[File]:
    """The files that paths, folders, globs and URLs stand for. Each pattern's go by name, part-2 before part-10."""
    files: list[File] = []
    for pattern in patterns:
        try:
            system, path = fsspec.url_to_fs(pattern, use_listings_cache=False)
            matches = [path] if system.exists(path) else sorted(system.glob(path))
            names = [name for match in matches for name in _below(system, match, named=match == path)]
            if names != [path]:
                refuse_lake_tables(system, names)
            found = [(name, member) for name in names for member in _members(system, name)]
        except (ImportError, OSError, ValueError) as error:
            raise UserError(f"{pattern}: {error}") from error
        if not found:
            raise UserError(f"{pattern}: no such file, and no data file matches")
        listed = [
            File(system, name, _partitions(name), member, len(files) + i) for i, (name, member) in enumerate(found)
        ]
        files += sorted(listed, key=_natural_order)
    return files


def _natural_order(file: File) -> list[str | int]:
    parts = re.split(r"([0-9]+)", file.name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def _below(system: fsspec.AbstractFileSystem, path: str, named: bool) -> list[str]:
    top = PurePosixPath(path) if named else PurePosixPath(path).parent
    names = sorted(system.find(path)) if system.isdir(path) else [path]
    return [name for name in names if not _is_hidden(PurePosixPath(name).relative_to(top))]


def _is_hidden(path: PurePosixPath) -> bool:
    """Spark, Hive and macOS leave such things as _SUCCESS, .part-0.crc and __MACOSX beside the data."""
    return any(part.startswith(("_", ".")) for part in path.parts)


def _members(system: fsspec.AbstractFileSystem, path: str) -> Sequence[str | None]:
    """A zip archive is read like a folder, without its README and licence. Any other file is its own only member."""
    if fsspec.utils.infer_compression(path) != "zip":
        return [None]
    try:
        with system.open(path, "rb") as stream, zipfile.ZipFile(stream) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    except zipfile.BadZipFile as error:
        raise UserError(f"{path}: can't be read; is it truncated or damaged? {error}") from error
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{path}: is encrypted; unpack it first")
    names = sorted(entry.filename for entry in entries)
    if len(set(names)) < len(names):
        raise UserError(f"{path}: holds several files of one name; unpack it first")
    notes = re.compile(r"(?i)(^|/)(readme|licen[cs]e)(\.\w+)?$")
    return names if len(names) == 1 else [n for n in names if not (_is_hidden(PurePosixPath(n)) or notes.search(n))]


def _decompressed(stream: IO[bytes], name: str) -> IO[bytes]:
    # fsspec knows .zst only beside a package that isn't needed here.
    compression = "zstd" if name.lower().endswith(".zst") else fsspec.utils.infer_compression(name)
    if not compression:
        return stream
    head = stream.read(len(PARQUET_MAGIC))
    stream.seek(0)
    if not head:
        raise EOFError("it is empty")
    if head == PARQUET_MAGIC:  # in x.parquet.gz, the ending often names the codec inside the file
        return stream
    if compression == "zstd":  # unlike fsspec's reader, Arrow's notices a missing end
        return io.BufferedReader(pa.CompressedInputStream(stream, "zstd"))
    return fsspec.compression.compr[compression](stream, mode="rb")


def _is_http(system: fsspec.AbstractFileSystem) -> bool:
    return "http" in system.protocol


def _partitions(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in PurePosixPath(path).parent.parts if "=" in folder)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}
