"""Reading any part of any tensor in a checkpoint, a piece at a time and with no other rank's help."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dinrec.inputs.errors import UserError
from dinrec.trainer.checkpoint.tensors import local_parts


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self._reader = folder, FsspecReader(str(folder))
        try:
            with (folder / ".metadata").open("rb") as file:
                metadata = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise UserError(f"{folder}: the checkpoint can't be read: {error}") from error
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self.tensors: dict[str, TensorStorageMetadata] = metadata.state_dict_metadata

    def load(self, state: Mapping[str, Any]) -> None:
        """Fill this rank's parts of `state`, which may be less than what was saved."""
        for name, whole, corner, tensor, _ in local_parts(state):
            if name not in self.tensors or self.tensors[name].size != whole:
                raise UserError(f"{self.folder}: has no {name} of shape {list(whole)}; was the job edited?")
            self._fill(name, corner, tensor)

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Of a tensor of one or two dimensions."""
        stored = self.tensors[name]
        rows = torch.empty(stop - start, *stored.size[1:], dtype=stored.properties.dtype)
        self._fill(name, (start, 0)[: rows.dim()], rows)
        return rows

    def _fill(self, name: str, corner: tuple[int, ...], target: Tensor) -> None:
        wanted = ChunkStorageMetadata(torch.Size(corner), target.shape)
        items = create_read_items_for_chunk_list(name, self.tensors[name], [wanted])
        self._reader.read_data(LoadPlan(items), _Into(target)).wait()


class _Into(dcp.DefaultLoadPlanner):
    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self._target = target

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self.transform_tensor(read_item, self._target)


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
