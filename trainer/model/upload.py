"""Batches on their way from the loader's arrays to tensors on the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dinrec.inputs.samples import Array


def upload(batch: Any, device: torch.device) -> Any:
    """The same tuples, lists and dicts, with a tensor for each array. Safe in any thread, and it waits for no GPU."""

    def on_device(array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        if device.type == "cpu":
            return tensor
        with torch.cuda.device(device):
            return tensor.pin_memory().to(device, non_blocking=True)

    return tree_map_only(np.ndarray, on_device, batch)
