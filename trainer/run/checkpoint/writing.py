"""Writing a rank's state, from a copy on the host or straight from the live tensors."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from dinrec.trainer.run.checkpoint.tensors import local_parts
from dinrec.trainer.run.storage import is_local

PIECE_BYTES = 16 << 20
"""A reader loads whole pieces. Were a shard one piece, every rank would hold a one-rank run's whole table."""


class Snapshot(dcp.DefaultSavePlanner):
    """This rank's part of the state, cut into pieces. They share the live memory until `copy_to_host`."""

    def __init__(self, state: Mapping[str, Any], leads: bool) -> None:
        super().__init__()
        self._items: list[WriteItem] = []
        self._pieces: dict[MetadataIndex, Tensor] = {}
        self._staging = bytearray()
        self.live = True
        for name, whole, corner, tensor, replicated in local_parts(state):
            if replicated and not leads:
                continue
            rows = max(1, PIECE_BYTES * len(tensor) // tensor.nbytes) if tensor.dim() else 1
            for number, piece in enumerate(tensor.split(rows) if tensor.dim() else [tensor]):
                offsets = torch.Size(at + number * rows * (axis == 0) for axis, at in enumerate(corner))
                data = TensorWriteData(ChunkStorageMetadata(offsets, piece.shape), TensorProperties(piece.dtype), whole)
                self._items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
                self._pieces[self._items[-1].index] = piece

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self._pieces.values())

    def copy_to_host(self) -> None:
        """After this, training may go on while the snapshot is written."""
        for index, piece in self._pieces.items():
            self._pieces[index] = piece.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.live = False

    def is_finite(self) -> bool:
        return all(bound.isfinite() for piece in self._pieces.values() for bound in piece.aminmax())

    def write(self, folder: Path, group: dist.ProcessGroup) -> dict[str, str]:
        """On all ranks at once. Returns the checksums of the files that this rank wrote."""
        writer = FsspecWriter(str(folder), sync_files=is_local(folder), per_thread_copy_ahead=0)
        create_stream, checksums = writer.fs.create_stream, {}

        @contextmanager
        def hashing(path: str, mode: str) -> Iterator[IO[bytes]]:
            with create_stream(path, mode) as stream:
                yield (hashed := _Hashed(stream))  # type: ignore[misc]
            checksums[os.path.basename(path).removesuffix(".tmp")] = hashed.digest.hexdigest()  # noqa: PTH119

        writer.fs.create_stream = hashing  # type: ignore[assignment, method-assign]
        if not is_local(folder):  # An object store has no folders, and s3fs would try to create the bucket.
            writer.fs.mkdir = lambda path: None  # type: ignore[method-assign]
        try:
            dcp.save({}, storage_writer=writer, planner=self, process_group=group)
        finally:
            self._pieces.clear()
        return checksums

    def create_local_plan(self) -> SavePlan:
        self.plan = SavePlan(self._items, planner_data={})
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        piece = self._pieces[write_item.index]
        if not self.live:
            return piece
        # torch's writer holds on to a piece of every tensor until the file ends, so all pass through one buffer.
        self._staging = self._staging or bytearray(max(each.nbytes for each in self._pieces.values()))
        staged = torch.frombuffer(self._staging, dtype=piece.dtype, count=piece.numel())
        return staged.view(piece.shape).copy_(piece)


class _Hashed(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream, self.digest = stream, xxhash.xxh3_64()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self._stream.write(data)

    def tell(self) -> int:
        return self._stream.tell()

    def fileno(self) -> int:
        self._stream.flush()  # it is asked for in order to sync
        return self._stream.fileno()
