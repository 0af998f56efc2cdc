"""Nested state as the parts of named tensors that this rank holds."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    name: str
    whole: torch.Size
    corner: tuple[int, ...]
    """Where in the whole tensor it begins."""
    tensor: Tensor
    replicated: bool


def local_parts(state: Mapping[str, Any], prefix: str = "") -> Iterator[Part]:
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from local_parts(value, f"{prefix}{key}.")
        elif hasattr(value, "local_shards"):
            for shard in value.local_shards():
                yield Part(
                    prefix + key,
                    value.metadata().size,
                    tuple(shard.metadata.shard_offsets),
                    shard.tensor.detach(),
                    False,
                )
        else:
            yield Part(prefix + key, value.shape, (0,) * value.dim(), value.detach(), True)
