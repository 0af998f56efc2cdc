"""Lookups through TorchRec, which sends each id to the rank that owns it. FBGEMM updates the rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from dinrec.embeddings.kernels import keys_of, local_kernels, pool_single_ids
from dinrec.embeddings.lookup import ArrayOrTensor, Fields, Vectors
from dinrec.embeddings.plan import Plan
from dinrec.inputs.samples import Array, Lists, offsets_of

_GPU_LISTS = 4096


class Keyed(NamedTuple):
    """The makings of a KeyedJaggedTensor."""

    keys: list[str]
    counts: list[int]
    numbers: ArrayOrTensor
    """The ids, the lengths and the offsets, end to end."""

    @staticmethod
    def of(lengths: dict[str, Array], values: list[Array]) -> "Keyed":
        joined = np.concatenate(list(lengths.values()))
        numbers = np.concatenate([*values, joined, offsets_of(joined)], dtype=np.int32, casting="same_kind")
        return Keyed(list(lengths), [len(ids) for ids in values], numbers)

    def jagged(self) -> KeyedJaggedTensor:
        lists = (len(self.numbers) - sum(self.counts)) // 2
        ids, lengths, offsets = self.numbers.long().split([sum(self.counts), lists, lists + 1])
        return KeyedJaggedTensor(self.keys, ids, lengths=lengths, offsets=offsets, length_per_key=self.counts)


class ShardedQuery(NamedTuple):
    sequences: Keyed
    """One key per table, with all the ids that it is asked for."""
    groups: list[tuple[list[str], int]]
    """The keys and the length of each `Fields`."""
    places: list[ArrayOrTensor] | None
    """If duplicates were removed: for each `Fields`, where its ids are in `sequences`, row by row."""
    bags: Keyed | None


class Exchange:
    """Backpropagating into the vectors updates their rows. All ranks must make the same calls in the same order."""

    def __init__(self, sharded: DistributedModelParallel, plan: Plan, device: torch.device) -> None:
        self._sharded, self._plan = sharded, plan
        self._alone = dist.get_world_size() == 1
        # For a GPU the host can't sort fast enough. There, TorchRec removes duplicates before the exchange.
        self.deduplicates = device.type == "cpu"
        self._sequence_kernels = list(local_kernels(sharded.module["sequence"]))
        if device.type == "cpu":
            for kernel in self._sequence_kernels:
                pool_single_ids(kernel)
        self._features = list(plan.keys)
        """In the order that a query has them, which for one rank is that of its kernels."""
        if self._alone:
            feature_of = {key: feature for feature, key in plan.keys.items()}
            self._features = [feature_of[key] for kernel in self._sequence_kernels for key in keys_of(kernel)]

    def query(self, groups: list[Fields], bags: dict[str, Lists], stride: int) -> ShardedQuery:
        """Pack rows of every table, with NumPy alone. `stride` is the largest number of samples on any rank."""
        keys = self._plan.keys
        asked = {
            feature: [group[feature] for group in groups if feature in group]
            for feature in self._features
            if feature not in bags
        }
        values = {keys[feature]: np.concatenate(arrays) for feature, arrays in asked.items()}
        places = None
        if self.deduplicates:
            found, first = {}, 0
            for feature, arrays in asked.items():
                values[keys[feature]], index = np.unique(values[keys[feature]], return_inverse=True)
                found[feature] = iter(np.split(index + first, np.cumsum([len(ids) for ids in arrays])))
                first += len(values[keys[feature]])
            places = [np.column_stack([next(found[f]) for f in group]).ravel() for group in groups]
        # Which sample an id belongs to is no concern of the lookup. Even lists suit the GPU kernels,
        # which take a list per warp, and make ranks with few samples or none look like any other.
        lists = 1 if self.deduplicates else _GPU_LISTS
        lengths = {key: np.diff(np.arange(lists + 1) * len(ids) // lists) for key, ids in values.items()}
        bag_lengths = {keys[name]: np.pad(bag.lengths, (0, stride - len(bag.lengths))) for name, bag in bags.items()}
        return ShardedQuery(
            Keyed.of(lengths, list(values.values())),
            [([keys[feature] for feature in group], len(next(iter(group.values())))) for group in groups],
            places,
            Keyed.of(bag_lengths, [bag.values[name] for name, bag in bags.items()]) if bags else None,
        )

    def send(self, query: ShardedQuery) -> "ShardedLookup":
        """Start sending an uploaded query's ids."""
        sequences: _Local | _Remote
        if self._alone:  # One rank has nothing to exchange, so it skips TorchRec's per-step Python.
            sequences = _Local(self._sequence_kernels, query.sequences.jagged())
        else:
            sequences = _Remote(self._sharded.module["sequence"], query.sequences.jagged())
        bags = _Remote(self._sharded.module["pooled"], query.bags.jagged()) if query.bags else None
        return ShardedLookup(query, sequences, bags, self._plan)


class _Local(NamedTuple):
    kernels: list[Any]
    ids: KeyedJaggedTensor

    def look_up(self) -> Tensor:
        if len(self.kernels) == 1:
            return self.kernels[0](self.ids)
        parts = self.ids.split([len(keys_of(kernel)) for kernel in self.kernels])
        return torch.cat([kernel(ids) for kernel, ids in zip(self.kernels, parts, strict=True)])


class _Remote:
    """Ids on their way to the ranks that own them."""

    def __init__(self, collection: Any, ids: KeyedJaggedTensor) -> None:
        self._collection, self._context = collection, collection.create_context()
        self._arriving = collection.input_dist(self._context, ids).wait()

    def look_up(self) -> Any:
        return self._collection.compute_and_output_dist(self._context, self._arriving.wait()).wait()


class ShardedLookup:
    def __init__(self, query: ShardedQuery, sequences: _Local | _Remote, bags: _Remote | None, plan: Plan) -> None:
        self._query, self._sequences, self._bags, self._plan = query, sequences, bags, plan

    def vectors(self) -> Vectors:
        if isinstance(self._sequences, _Local):
            vectors = self._sequences.look_up()
        else:
            found = self._sequences.look_up()
            vectors = torch.cat([found[key].values() for key in self._query.sequences.keys])
        sums = self._bags.look_up().to_dict() if self._bags else {}
        bags = {feature: sums[key] for feature, key in self._plan.keys.items() if key in sums}
        return Vectors(_arranged(vectors, self._query), bags)


def _arranged(vectors: Tensor, query: ShardedQuery) -> list[Tensor]:
    """The vectors of `query.sequences`, laid out as its groups."""
    if query.places is not None:
        return [
            vectors.index_select(0, places).view(length, len(keys) * vectors.shape[1])
            for places, (keys, length) in zip(query.places, query.groups, strict=True)
        ]
    order = [(key, i) for key in query.sequences.keys for i, (keys, _) in enumerate(query.groups) if key in keys]
    pieces = dict(zip(order, vectors.split([query.groups[i][1] for _, i in order]), strict=True))
    return [torch.cat([pieces[key, i] for key in keys], 1) for i, (keys, _) in enumerate(query.groups)]
