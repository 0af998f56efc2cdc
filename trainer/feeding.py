"""Batches on their way from the loader's arrays to tensors on the device."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dinrec.inputs.limits import cpu_count
from dinrec.inputs.prefetch import ahead
from dinrec.trainer.workers import Parcel, Place, Workers

_MOST_WORKERS = 12
_STEPS_THAT_REPAY_A_WORKER = 100


class Feeder:
    """Loads the coming steps' batches: in threads for a CPU, and in processes for a GPU."""

    def __init__(self, load: Callable[[int], Any], device: torch.device, steps: int) -> None:
        self._load, self._device = load, device
        cores = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._count = max(1, min(cores - 1, steps // _STEPS_THAT_REPAY_A_WORKER, _MOST_WORKERS))
        self._workers: Workers | None = None

    def batches(self, steps: range) -> Iterator[Any]:
        if self._device.type == "cpu":
            return ahead(lambda step: upload(self._load(step), self._device), steps)
        if self._workers is None:
            self._workers = Workers(self._load, self._count)
        return (upload_parcel(parcel, self._device) for parcel in self._workers.map(steps))

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()


def upload(batch: Any, device: torch.device) -> Any:
    """The same tuples, lists and dicts, with a tensor for each array. It is safe in any thread."""
    return tree_map_only(np.ndarray, lambda array: _to_device(torch.from_numpy(array), device), batch)


def upload_parcel(parcel: Parcel, device: torch.device) -> Any:
    """Likewise, in one copy."""
    payload = _to_device(torch.from_numpy(parcel.payload), device)

    def tensor_at(place: Place) -> Tensor:
        return payload[place.start : place.stop].view(getattr(torch, place.dtype)).view(place.shape)

    return parcel.open(tensor_at)


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The copy has a stream of its own, so the host waits for it alone and not for the steps under way."""
    if device.type == "cpu":
        return tensor
    with torch.cuda.stream(_copying_stream(device)):
        copy = tensor.to(device)
    copy.record_stream(torch.cuda.current_stream(device))
    return copy


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
