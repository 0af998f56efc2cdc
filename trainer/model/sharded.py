"""A job's tables and tower, and the way from encoded samples to the tower's inputs."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dinrec.embeddings.exchange import ArrayOrTensor, Lookup, Query
from dinrec.embeddings.plan import Table
from dinrec.embeddings.tables import Tables
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of
from dinrec.inputs.storage.split import Split
from dinrec.models.inputs import HistoryInputs, Inputs
from dinrec.models.layers.dice import share_statistics
from dinrec.models.ops.segments import Packed
from dinrec.models.spec import InputSpec, TableSet
from dinrec.trainer.job.config import Job
from dinrec.trainer.model.tower import new_tower


class Batch(NamedTuple):
    """One rank's samples, and then filler up to the stride. So the tower sees as many on every rank, and never none."""

    queries: dict[str, Query]
    """For each set of tables."""
    numbers: ArrayOrTensor
    real: ArrayOrTensor
    layouts: list[Packed]


class Model:
    """Tables are sharded and the tower is replicated. Both start the same on any number of ranks."""

    def __init__(self, job: Job, encoding: Encoding, device: torch.device) -> None:
        self.job, self.device, self.tower = job, device, new_tower(job).to(device)
        self.spec = self.tower.spec
        self.pretrained = {self.own_tables(index).key for index in self.tower.pretrainings()}
        """The sets of tables that are frozen while the clicks train."""
        counts = {name: vocabulary.counts for name, vocabulary in encoding.vocabularies.items()}
        lengths = {name: history.max_length / 2 for name, history in job.all_histories.items()}
        mba = job.embeddings.strength(job.train.batch_size)
        self.tables: dict[str, Tables] = {}
        with torch.random.fork_rng(devices=[]):  # TorchRec draws weights, which are replaced later
            for each in self.spec.table_sets:
                described = describe_tables(self.spec, each, counts, lengths)
                earlier = [tables.plan for tables in self.tables.values()]
                self.tables[each.key] = Tables(described, each.dim, job.embeddings, device, earlier, mba)
        self.main_tables = self.tables[self.spec.tables.key]
        assert dist.group.WORLD is not None
        share_statistics(self.tower, dist.group.WORLD)

    def own_tables(self, history: int) -> TableSet:
        tables = self.spec.histories[history].own_tables
        assert tables
        return tables

    def initialise_tables(self) -> None:
        for number, tables in enumerate(self.tables.values()):
            tables.initialise([self.job.train.seed, number])

    def start_at_odds(self, train: Split) -> None:
        """Set the head's bias to the label's log odds. For a rare label, Adam would need thousands of steps."""
        log_odds = train.log_odds() + math.log(self.job.kept_negatives)
        torch.nn.init.constant_(self.tower.head.output_layer.bias, log_odds)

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
        queries = {self.spec.tables.key: self.main_tables.exchange.query(groups, samples.bags, stride)}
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
        return self.tables[tables.key].exchange.query([{name: events[name] for name in tables.features}], {}, 0)

    def send(self, queries: Mapping[str, Query]) -> dict[str, Lookup]:
        """Start the exchange of uploaded ids."""
        return {key: self.tables[key].exchange.send(query) for key, query in queries.items()}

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


def describe_tables(
    spec: InputSpec, tables: TableSet, counts: Mapping[str, Array], lengths: Mapping[str, float]
) -> dict[str, Table]:
    """One of the spec's sets of tables, for the planner. `lengths` are the histories' means."""

    def lookups(feature: str) -> float:
        if tables == spec.tables:
            return 1 + sum(lengths[history.name] for history in spec.histories if feature in history.fields)
        return sum(lengths[history.name] for history in spec.histories if history.own_tables == tables)

    return {name: Table(counts[name], name in spec.bags, lookups(name)) for name in tables.features}
