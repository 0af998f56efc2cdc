"""Reading any part of any tensor in a checkpoint, a piece at a time and with no other rank's help."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dinrec.inputs.errors import UserError
from dinrec.trainer.run.checkpoint.tensors import local_parts
from dinrec.trainer.run.formats import stored_name
from dinrec.trainer.run.storage import read_range


class Checkpoint:
    def __init__(self, folder: Path, format: int) -> None:
        self.folder, self._format = folder, format
        try:
            with (folder / ".metadata").open("rb") as file:
                metadata = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise UserError(f"{folder}: the checkpoint can't be read: {error}") from error
        self._tensors: dict[str, TensorStorageMetadata] = metadata.state_dict_metadata
        self._locations = metadata.storage_data
        self._last_piece: tuple[MetadataIndex, Tensor] | None = None

    def load(self, state: Mapping[str, Any]) -> None:
        """Fill this rank's parts of `state`, which may be less than what was saved."""
        for name, whole, corner, tensor, _ in local_parts(state):
            if self.shape(name) != whole:
                raise UserError(f"{self.folder}: has no {name} of shape {list(whole)}; was the job edited?")
            self._fill(name, corner, tensor)

    def shape(self, name: str) -> torch.Size | None:
        """None if there is no such tensor."""
        stored = self._tensors.get(self._stored_name(name))
        return stored.size if stored else None

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Of a tensor of one or two dimensions."""
        stored = self._tensors[self._stored_name(name)]
        rows = torch.empty(stop - start, *stored.size[1:], dtype=stored.properties.dtype)
        self._fill(name, (start, 0)[: rows.dim()], rows)
        return rows

    def _stored_name(self, name: str) -> str:
        return stored_name(name, self._format, self._tensors)

    def _fill(self, name: str, corner: tuple[int, ...], target: Tensor) -> None:
        name = self._stored_name(name)
        wanted = ChunkStorageMetadata(torch.Size(corner), target.shape)
        for item in create_read_items_for_chunk_list(name, self._tensors[name], [wanted]):
            source = _region(self._piece(item.storage_index), item.storage_offsets, item.lengths)
            _region(target, item.dest_offsets, item.lengths).copy_(source)

    def _piece(self, index: MetadataIndex) -> Tensor:
        """Fetch exactly its bytes. The last piece is kept, since a reader of rows often goes on within it."""
        if self._last_piece is None or self._last_piece[0] != index:
            location = self._locations[index]
            data = read_range(self.folder / location.relative_path, location.offset, location.length)
            self._last_piece = index, torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return self._last_piece[1]


def _region(tensor: Tensor, corner: torch.Size, lengths: torch.Size) -> Tensor:
    return tensor[tuple(slice(start, start + length) for start, length in zip(corner, lengths, strict=True))]


class _Unpickler(pickle.Unpickler):
    """`.metadata` is a pickle, and a run may come from anyone, so it may only name the classes that belong in it."""

    _ALLOWED = frozenset(
        f"{module}.{name}"
        for module, names in {
            "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
            "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
            "torch.distributed.checkpoint.filesystem": "_StorageInfo",
            "torch.serialization": "_get_layout",
            "torch": "Size float16 float32 int64",
        }.items()
        for name in names.split()
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"its .metadata names {module}.{name}, which has no place there")
        return super().find_class(module, name)
