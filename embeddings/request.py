"""One rank's ids for one step, packed for TorchRec. This runs in the loader's threads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from dinrec.inputs.samples import Array, Lists, offsets_of

_GPU_LISTS = 4096


class Request(NamedTuple):
    sequences: KeyedJaggedTensor
    """One key per table, with all the ids that it is asked for."""
    pieces: dict[str, list[int]]
    """The lengths of the arrays that each table's ids came in."""
    inverse: dict[str, Tensor]
    """Where duplicates were removed: each id's place among its table's distinct ids."""
    bags: KeyedJaggedTensor | None


def upload(array: Array, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def pack(
    ids: dict[str, list[Array]],
    bags: dict[str, Lists],
    stride: int,
    keys: dict[str, str],
    device: torch.device,
) -> Request:
    """`keys` maps features to TorchRec's keys, in the order wanted. `stride` is the same on all ranks."""
    features = [feature for feature in keys if feature in ids]
    values = {feature: np.concatenate(ids[feature]) for feature in features}
    inverse = {}
    if device.type == "cpu":
        # On a GPU the host can't sort this fast, and TorchRec removes duplicates before the exchange.
        for feature in features:
            values[feature], index = np.unique(values[feature], return_inverse=True)
            inverse[feature] = torch.from_numpy(index)
    # Which sample an id belongs to is no concern of the lookup. Even lists suit the GPU kernels,
    # which take a list per warp, and make ranks with few samples or none look like any other.
    lists = 1 if device.type == "cpu" else _GPU_LISTS
    lengths = {keys[feature]: np.diff(np.arange(lists + 1) * len(values[feature]) // lists) for feature in features}
    pooled = [feature for feature in keys if feature in bags]
    bag_lengths = {keys[f]: np.pad(bags[f].lengths, (0, stride - len(bags[f].lengths))) for f in pooled}
    return Request(
        _keyed(lengths, list(values.values()), device),
        {feature: [len(piece) for piece in ids[feature]] for feature in features},
        inverse,
        _keyed(bag_lengths, [bags[feature].values[feature] for feature in pooled], device) if pooled else None,
    )


def _keyed(lengths: dict[str, Array], values: list[Array], device: torch.device) -> KeyedJaggedTensor:
    joined = np.concatenate(list(lengths.values()))
    counts = [len(ids) for ids in values]
    parts = [*values, joined, offsets_of(joined)]
    packed = upload(np.concatenate(parts, dtype=np.int32, casting="same_kind"), device).long()
    ids, list_lengths, offsets = packed.split([sum(counts), len(joined), len(joined) + 1])
    return KeyedJaggedTensor(list(lengths), ids, lengths=list_lengths, offsets=offsets, length_per_key=counts)
