"""A job's tables and tower, and the way from encoded samples to the tower's inputs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dinrec.embeddings.exchange import Packed, Request
from dinrec.embeddings.plan import Table
from dinrec.embeddings.tables import Tables
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of, ranges
from dinrec.models.dice import share_statistics
from dinrec.models.inputs import History, Inputs
from dinrec.trainer.job import Job
from dinrec.trainer.tower import new_tower


class Batch(NamedTuple):
    """One rank's samples, and then filler up to the stride. So the tower sees as many on every rank, and never none."""

    request: Request
    refiner_request: Request | None
    numbers: Packed
    real: Packed
    offsets: dict[str, Packed]
    """[B + 1] for each history."""
    shared: dict[str, Packed]
    """[P] the looked-up event at each position, for histories that several candidates point at."""


class Model:
    """Tables are sharded and the tower is replicated. Both start the same on any number of ranks."""

    def __init__(self, job: Job, encoding: Encoding, device: torch.device) -> None:
        self.job, self.device, self.tower = job, device, new_tower(job).to(device)
        counts = {name: vocabulary.counts for name, vocabulary in encoding.vocabularies.items()}
        described = describe_tables(job, counts, {name: h.max_length / 2 for name, h in job.all_histories.items()})
        with torch.random.fork_rng(devices=[]):  # TorchRec draws weights, which are replaced later
            self.all_tables: dict[str, Tables] = {}
            for kind, (group, dim) in described.items():
                earlier = [tables.plan for tables in self.all_tables.values()]
                self.all_tables[kind] = Tables(group, dim, job.embeddings, device, earlier)
        self.tables, self.refiner_tables = self.all_tables["tables"], self.all_tables.get("refiner_tables")
        assert dist.group.WORLD is not None
        share_statistics(self.tower, dist.group.WORLD)

    def state(self) -> dict[str, Any]:
        """Everything that scoring needs, sharing the live memory."""
        return {"tower": self.tower.state_dict()} | {name: t.weights() for name, t in self.all_tables.items()}

    def pack(self, samples: Samples, stride: int, *, training: bool = False) -> Batch:
        """With NumPy alone, so in any thread. `stride` is at least the most samples that any rank has."""
        offsets, shared = {}, {}
        for name, history in samples.histories.items():
            lengths = history.lengths
            if samples.owner is not None:
                lengths = lengths[samples.owner]
                shared[name] = ranges(history.offsets[samples.owner], lengths)
            offsets[name] = offsets_of(padded(lengths, stride))
        groups = [samples.ids, *(history.values for history in samples.histories.values())]
        return Batch(
            self.tables.lookup.request(groups, samples.bags, stride),
            self.refiner_request(samples.histories[self.job.pattern_history]) if self.refiner_tables else None,
            padded(samples.numbers, stride),
            padded(samples.weight > 0 if training else np.ones(len(samples), bool), stride),
            offsets,
            shared,
        )

    def send(self, batch: Batch) -> Callable[[], Inputs]:
        """Start the exchange of an uploaded batch's ids. The call returned looks them up and lays them out."""
        lookup = self.tables.lookup.send(batch.request)
        refiner_lookup = batch.refiner_request and self.send_to_refiner(batch.refiner_request)

        def receive() -> Inputs:
            job = self.job
            (singles, *all_events), bags = lookup()
            singles = fitted(singles, len(batch.real))
            single, histories = dict(zip(job.named("id"), singles.split(job.model.dim, 1), strict=True)), {}
            for name, *events in zip(job.all_histories, all_events, strict=True):
                if refiner_lookup and name == job.pattern_history:
                    with torch.no_grad():
                        events.append(refiner_lookup())
                if name in batch.shared:
                    events = [e.index_select(0, batch.shared[name]) for e in events]
                candidate = torch.cat([single[field] for field in job.fields(name)], 1)
                histories[name] = History(events[0], batch.offsets[name], candidate, *events[1:])
            return Inputs(torch.cat([singles, *bags, batch.numbers], 1), histories, batch.real)

        return receive

    def refiner_request(self, events: Lists) -> Request:
        assert self.refiner_tables
        fields = {name: events.values[name] for name in self.job.refiner_fields}
        return self.refiner_tables.lookup.request([fields], {}, 0)

    def send_to_refiner(self, request: Request) -> Callable[[], Tensor]:
        """Like `send`, for the [P, R] events that the refinement network sees."""
        assert self.refiner_tables
        lookup = self.refiner_tables.lookup.send(request)
        return lambda: lookup().groups[0]


def padded(array: Array, rows: int) -> Array:
    """A copy, with zeros below it."""
    result = np.zeros((rows, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result


def fitted(vectors: Tensor, rows: int) -> Tensor:
    """With filler added, to make this many rows."""
    return vectors if len(vectors) == rows else F.pad(vectors, (0, 0, 0, rows - len(vectors)))


def describe_tables(
    job: Job, counts: Mapping[str, Array], lengths: Mapping[str, float]
) -> dict[str, tuple[dict[str, Table], int]]:
    """The model's tables and the refinement network's, each with their width. `lengths` are the histories' means."""
    tables = {
        name: Table(
            counts[name],
            job.all_features[name].kind == "bag",
            1 + sum(length for history, length in lengths.items() if name in job.fields(history)),
        )
        for name in job.named("id", "bag")
    }
    refiner = {name: tables[name]._replace(lookups=lengths[job.pattern_history]) for name in job.refiner_fields}
    described = {"tables": (tables, job.model.dim)}
    return described | ({"refiner_tables": (refiner, job.model.dpn.refiner_dim)} if job.model.refines else {})
