"""Requests for tables that lie whole on one device, and the update in their backward pass."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec.distributed import DistributedModelParallel

from dinrec.embeddings.direct import kernels
from dinrec.embeddings.kernels import first_rows, joined_memory, local_kernels
from dinrec.embeddings.lookup import Fields, Packed, Vectors
from dinrec.embeddings.mba import decay_of
from dinrec.embeddings.plan import Plan
from dinrec.inputs.samples import Lists


class Rows(NamedTuple):
    """A request. Rows are numbered from 1 through all tables of a `_Block`, so zeros can pad any of these arrays."""

    groups: list[Packed]
    """[n, features] for each `Fields`."""
    bags: list[Packed]
    """[n, 1] for each bag."""
    owners: list[Packed]
    """[n] the sample that each of a bag's ids belongs to."""
    stride: int

    def arrays(self) -> list[Packed]:
        return [*self.groups, *self.bags, *self.owners]


class Direct:
    """A `Lookup` that never waits for the host."""

    def __init__(self, sharded: DistributedModelParallel, plan: Plan, optimizer: str, device: torch.device) -> None:
        self._plan, self._optimizer = plan, optimizer
        self._rates = torch.ones(3, device=device)
        self._lr, self._first_correction, self._second_correction = self._rates
        self._blocks: dict[str, _Block] = {}
        self._first_row: dict[str, int] = {}
        for kind, collection in sharded.module.items():
            (kernel,) = local_kernels(collection)
            self._blocks[kind] = _Block(kernel, optimizer, self._rates)
            self._first_row |= first_rows(kernel)

    def regularise(self, strength: float) -> None:
        for block in self._blocks.values():
            block.decay = decay_of(block.kernel, self._plan.counts(), strength)

    def schedule(self, step: int, lr: float) -> None:
        self._lr.fill_(lr)
        if self._optimizer == "adam":
            self._first_correction.fill_(1 - kernels.FIRST_BETA.value ** (step + 1))
            self._second_correction.fill_(1 - kernels.SECOND_BETA.value ** (step + 1))

    def request(self, groups: list[Fields], bags: dict[str, Lists], stride: int) -> Rows:
        in_order = [bags[feature] for feature in self._plan.keys if feature in bags]
        return Rows(
            [self._numbered(group) for group in groups],
            [self._numbered(bag.values) for bag in in_order],
            [np.repeat(np.arange(len(bag.lengths), dtype=np.int32), bag.lengths) for bag in in_order],
            stride,
        )

    def send(self, request: Rows) -> Callable[[], Vectors]:
        def receive() -> Vectors:
            groups = self._blocks["sequence"].look_up(request.groups)
            members = self._blocks["pooled"].look_up(request.bags) if request.bags else []
            sums = [
                vectors.new_zeros(request.stride, vectors.shape[1]).index_add(0, owners, vectors)
                for vectors, owners in zip(members, request.owners, strict=True)
            ]
            return Vectors(groups, sums)

        return receive

    def _numbered(self, fields: Fields) -> Packed:
        rows = np.empty((len(next(iter(fields.values()))), len(fields)), np.int32)
        for column, (feature, ids) in enumerate(fields.items()):
            key = self._plan.keys[feature]
            if ids.min(initial=0) < 0 or ids.max(initial=0) >= len(self._plan.tables[key].counts):
                raise IndexError(f"an id of {feature} lies outside its table")
            np.add(ids, self._first_row[key] + 1, out=rows[:, column])
        return rows


class _Block:
    """The tables of one FBGEMM kernel, which lie end to end in memory."""

    def __init__(self, kernel: Any, optimizer: str, rates: Tensor) -> None:
        self.kernel, self._optimizer, self._rates = kernel, optimizer, rates
        self._weights, *state = joined_memory(kernel)
        self._first, self._second = [*state, None, None][:2]
        self._elected = torch.empty(len(self._weights), dtype=torch.int32, device=rates.device)
        self.decay: Tensor | None = None

    def look_up(self, lists: Sequence[Tensor]) -> list[Tensor]:
        if not torch.is_grad_enabled():
            return self.read(lists, elect=False)
        # Autograd runs the backward pass only of a function that has an input with a gradient.
        return list(_Training.apply(self, torch.empty(0, requires_grad=True), *lists))

    def read(self, lists: Sequence[Tensor], *, elect: bool) -> list[Tensor]:
        dim, found = self._weights.shape[1], []
        elected = self._elected if elect else None
        for rows, first_slot in zip(lists, _first_slots(lists), strict=False):
            vectors = self._weights.new_empty(len(rows), rows.shape[1] * dim)
            programs, tile = kernels.tiling(rows.numel(), dim)
            kernels.look_up[programs,](rows, self._weights, vectors, elected, rows.numel(), first_slot, *tile)
            found.append(vectors)
        return found

    def update(self, lists: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        dim, first_slots = self._weights.shape[1], _first_slots(lists)
        sums = self._weights.new_zeros(first_slots[-1], dim)
        for rows, gradient in zip(lists, gradients, strict=True):
            programs, tile = kernels.tiling(rows.numel(), dim)
            kernels.add_up[programs,](rows, gradient.contiguous(), self._elected, sums, rows.numel(), *tile)
        tables = self._elected, self._weights, self._first, self._second, self.decay, self._rates
        for rows, first_slot in zip(lists, first_slots, strict=False):
            programs, tile = kernels.tiling(rows.numel(), dim)
            kernels.update[programs,](rows, sums, *tables, rows.numel(), first_slot, self._optimizer, *tile)


class _Training(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: _Block, _: Tensor, *lists: Tensor) -> tuple[Tensor, ...]:
        ctx.block = block
        ctx.save_for_backward(*lists)
        return tuple(block.read(lists, elect=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.block.update(ctx.saved_tensors, gradients)
        return (None,) * (2 + len(gradients))


def _first_slots(lists: Sequence[Tensor]) -> list[int]:
    """Each list's first slot, and then the number of slots."""
    return [0, *accumulate(rows.numel() for rows in lists)]
