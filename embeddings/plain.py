"""Tables as plain tensors, for scoring in one CPU process. That spares it the seconds of importing TorchRec."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinrec.embeddings.lookup import Fields, Query, Vectors
from dinrec.inputs.samples import Lists


class PlainTables:
    def __init__(self, rows: Mapping[str, int], dim: int, precision: str) -> None:
        """They are empty until a checkpoint is loaded into their `weights`."""
        self._tables = {name: torch.empty(count, dim, dtype=getattr(torch, precision)) for name, count in rows.items()}

    def weights(self) -> dict[str, Any]:
        return {f"table{number}": table for number, table in enumerate(self._tables.values())}

    def query(self, groups: list[Fields], bags: dict[str, Lists], stride: int) -> Query:
        """Copies, since a store's arrays can't be written to and so can't become tensors."""
        own_groups = [{name: ids.copy() for name, ids in group.items()} for group in groups]
        own_bags = {}
        for name, bag in bags.items():
            own_bags[name] = bag.values[name].copy(), np.pad(bag.offsets, (0, stride - len(bag)), "edge")
        return own_groups, own_bags

    def send(self, query: Query) -> "_PlainLookup":
        return _PlainLookup(self._tables, *query)


class _PlainLookup(NamedTuple):
    tables: dict[str, Tensor]
    groups: list[dict[str, Tensor]]
    bags: dict[str, tuple[Tensor, Tensor]]
    """Each one's ids and offsets."""

    def vectors(self) -> Vectors:
        groups = [torch.cat([self._rows(name, ids) for name, ids in group.items()], 1) for group in self.groups]
        sums = {
            name: F.embedding_bag(torch.arange(len(ids)), self._rows(name, ids), offsets[:-1], mode="sum")
            for name, (ids, offsets) in self.bags.items()
        }
        return Vectors(groups, sums)

    def _rows(self, feature: str, ids: Tensor) -> Tensor:
        return self.tables[feature].index_select(0, ids).float()
