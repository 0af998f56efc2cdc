"""Delta Lake, Hudi and Iceberg keep deleted and overwritten rows in their folders, where only their logs tell."""

from collections.abc import Sequence
from contextlib import suppress
from posixpath import basename, dirname

import fsspec

from dinrec.inputs.errors import UserError

_MARKERS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    ".hoodie_partition_metadata": "Hudi",
    ".hoodie_partition_metadata.parquet": "Hudi",
}


def refuse_lake_tables(system: fsspec.AbstractFileSystem, paths: Sequence[str]) -> None:
    """For the files that a folder or a glob stands for."""
    for folder in dict.fromkeys(map(_above_partitions, paths)):
        if kind := _table_format(system, folder):
            raise UserError(
                f"{folder}: belongs to a table of {kind}, whose files also hold deleted and overwritten rows. "
                "Write its current rows to Parquet, list its current files, or in Python pass it as an Arrow table"
            )


def _above_partitions(path: str) -> str:
    folder = dirname(path)
    while "=" in basename(folder):
        folder = dirname(folder)
    return folder


def _table_format(system: fsspec.AbstractFileSystem, folder: str) -> str | None:
    with suppress(OSError):  # a bucket's policy may hide what lies beside the data
        for marker, kind in _MARKERS.items():
            if system.exists(f"{folder}/{marker}"):
                return kind
        beside = f"{dirname(folder)}/metadata"
        if basename(folder) in ("data", "metadata") and system.glob(f"{beside}/*.metadata.json*"):
            return "Iceberg"
    return None
