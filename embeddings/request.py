"""One rank's ids for one step, packed for TorchRec. This runs in the loader's threads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from dinrec.inputs.samples import Array, Lists, offsets_of

_GPU_LISTS = 4096


Fields = dict[str, Array]
"""Equally many ids of several features, whose vectors are wanted side by side."""


class Request(NamedTuple):
    sequences: KeyedJaggedTensor
    """One key per table, with all the ids that it is asked for."""
    groups: list[tuple[list[str], int]]
    """The keys and the length of each `Fields`."""
    places: list[Tensor] | None
    """If duplicates were removed: for each `Fields`, where its ids are in `sequences`, row by row."""
    bags: KeyedJaggedTensor | None


def upload(array: Array, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def pack(
    groups: list[Fields], bags: dict[str, Lists], stride: int, keys: dict[str, str], device: torch.device
) -> Request:
    """`keys` maps features to TorchRec's keys, in the order wanted. `stride` is the same on all ranks."""
    asked = {
        feature: [group[feature] for group in groups if feature in group] for feature in keys if feature not in bags
    }
    values = {keys[feature]: np.concatenate(arrays) for feature, arrays in asked.items()}
    places = None
    if _deduplicates(device):
        found, first = {}, 0
        for feature, arrays in asked.items():
            values[keys[feature]], index = np.unique(values[keys[feature]], return_inverse=True)
            found[feature] = iter(np.split(index + first, np.cumsum([len(ids) for ids in arrays])))
            first += len(values[keys[feature]])
        places = [torch.from_numpy(np.column_stack([next(found[f]) for f in group]).ravel()) for group in groups]
    # Which sample an id belongs to is no concern of the lookup. Even lists suit the GPU kernels,
    # which take a list per warp, and make ranks with few samples or none look like any other.
    lists = 1 if _deduplicates(device) else _GPU_LISTS
    lengths = {key: np.diff(np.arange(lists + 1) * len(ids) // lists) for key, ids in values.items()}
    bag_lengths = {keys[name]: np.pad(bag.lengths, (0, stride - len(bag.lengths))) for name, bag in bags.items()}
    return Request(
        _keyed(lengths, list(values.values()), device),
        [([keys[feature] for feature in group], len(next(iter(group.values())))) for group in groups],
        places,
        _keyed(bag_lengths, [bag.values[name] for name, bag in bags.items()], device) if bags else None,
    )


def _deduplicates(device: torch.device) -> bool:
    """For a GPU the host can't sort fast enough. There, TorchRec removes duplicates before the exchange."""
    return device.type == "cpu"


def _keyed(lengths: dict[str, Array], values: list[Array], device: torch.device) -> KeyedJaggedTensor:
    joined = np.concatenate(list(lengths.values()))
    counts = [len(ids) for ids in values]
    parts = [*values, joined, offsets_of(joined)]
    packed = upload(np.concatenate(parts, dtype=np.int32, casting="same_kind"), device).long()
    ids, list_lengths, offsets = packed.split([sum(counts), len(joined), len(joined) + 1])
    return KeyedJaggedTensor(list(lengths), ids, lengths=list_lengths, offsets=offsets, length_per_key=counts)
