"""A job's tables and tower, and the way from encoded samples to the tower's inputs."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinrec.embeddings.lookup import ArrayOrTensor, Lookup, Lookups, Query
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of
from dinrec.models.inputs import HistoryInputs, Inputs
from dinrec.models.ops.segments import Packed
from dinrec.models.spec import TableSet
from dinrec.models.tower import Tower
from dinrec.trainer.job.config import Job


class Batch(NamedTuple):
    """One rank's samples, and then filler up to the stride. So the tower sees as many on every rank, and never none."""

    queries: dict[str, Query]
    """For each set of tables."""
    numbers: ArrayOrTensor
    real: ArrayOrTensor
    layouts: list[Packed]


class Model:
    """A tower, with a set of tables under each key of its spec."""

    def __init__(self, job: Job, tower: Tower, tables: Mapping[str, Lookups], device: torch.device) -> None:
        self.job, self.tower, self.spec, self.tables, self.device = job, tower.to(device), tower.spec, tables, device
        self.pretrained = {self.own_tables(index).key for index in tower.pretrainings()}
        """The sets of tables that are frozen while the clicks train."""

    def own_tables(self, history: int) -> TableSet:
        tables = self.spec.histories[history].own_tables
        assert tables
        return tables

    def state(self) -> dict[str, Any]:
        """Everything that scoring needs, sharing the live memory."""
        return {"tower": self.tower.state_dict()} | {key: tables.weights() for key, tables in self.tables.items()}

    def pack(self, samples: Samples, stride: int, *, shared: bool, real: Array | None = None) -> Batch:
        """With NumPy alone, so in any thread. `stride` is at least the most samples that any rank has.

        Samples may share histories only if `shared`. Those that aren't `real` count as filler.
        """
        histories = [samples.histories[history.name] for history in self.spec.histories]
        groups = [{name: samples.ids[name] for name in self.spec.ids}]
        for history, lists in zip(self.spec.histories, histories, strict=True):
            groups.append({name: lists.values[name] for name in history.fields})
        queries = {self.spec.tables.key: self.tables[self.spec.tables.key].query(groups, samples.bags, stride)}
        for history, lists in zip(self.spec.histories, histories, strict=True):
            if history.own_tables:
                queries[history.own_tables.key] = self.own_query(history.own_tables, lists.values)
        return Batch(
            queries,
            padded(samples.numbers, stride),
            padded(np.ones(len(samples), bool) if real is None else real, stride),
            [_layout(lists, samples.owner if shared else None, stride) for lists in histories],
        )

    def own_query(self, tables: TableSet, events: Mapping[str, Array]) -> Query:
        return self.tables[tables.key].query([{name: events[name] for name in tables.features}], {}, 0)

    def send(self, queries: Mapping[str, Query]) -> dict[str, Lookup]:
        """Start the exchange of uploaded ids."""
        return {key: self.tables[key].send(query) for key, query in queries.items()}

    def inputs(self, batch: Batch, lookups: Mapping[str, Lookup]) -> Inputs:
        """Finish the batch's lookups, and lay the vectors out for the tower."""
        spec = self.spec
        (of_ids, *of_histories), of_bags = lookups[spec.tables.key].vectors()
        of_ids = with_filler(of_ids, len(batch.real))
        vectors = dict(zip(spec.ids, of_ids.split(spec.tables.dim, 1), strict=True)) | of_bags
        features, candidates = spec.arrange(vectors, batch.numbers, partial(torch.cat, dim=1))
        histories = []
        for index, history in enumerate(spec.histories):
            own_events = None
            if own := history.own_tables:
                with torch.set_grad_enabled(torch.is_grad_enabled() and own.key not in self.pretrained):
                    (own_events,) = lookups[own.key].vectors().groups
            histories.append(HistoryInputs(of_histories[index], candidates[index], batch.layouts[index], own_events))
        return Inputs(features, histories, batch.real)


def _layout(history: Lists, owner: Array | None, stride: int) -> Packed:
    """Empty requests are added up to the stride, and the filler candidates point at the first of those."""
    arrays: list[ArrayOrTensor] = [offsets_of(padded(history.lengths, stride))]
    if owner is not None:
        arrays.append(np.concatenate([owner, np.full(stride - len(owner), len(history))]))
        arrays.append(np.ones(history.lengths[owner].sum(), bool))
    return Packed(*arrays)


def padded(array: Array, rows: int) -> Array:
    """A copy, with zeros below it."""
    result = np.zeros((rows, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result


def with_filler(vectors: Tensor, rows: int) -> Tensor:
    """With zeros below them, to make this many rows."""
    return vectors if len(vectors) == rows else F.pad(vectors, (0, 0, 0, rows - len(vectors)))
