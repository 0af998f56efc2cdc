"""The FBGEMM kernels inside TorchRec's sharded collections. No other file touches their private names."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection


def local_kernels(module: nn.Module) -> Iterator[Any]:
    """The modules that look up this rank's shards: each maps a KeyedJaggedTensor of local rows to vectors."""
    for collection in module.modules():
        if isinstance(collection, ShardedEmbeddingCollection | ShardedEmbeddingBagCollection):
            for lookup in collection._lookups:
                # Data-parallel tables come wrapped in DistributedDataParallel.
                yield from getattr(lookup, "module", lookup)._emb_modules


def keys_of(kernel: Any) -> list[str]:
    """In the order in which it takes their ids."""
    return kernel.config.feature_names()


def local_shards(kernel: Any) -> Iterator[tuple[str, slice, slice]]:
    """The table, rows and columns of each shard in a kernel."""
    for table in kernel.config.embedding_tables:
        row, column = table.local_metadata.shard_offsets
        yield table.name, slice(row, row + table.local_rows), slice(column, column + table.local_cols)


def with_single_bags(features: KeyedJaggedTensor, *, keep: bool) -> KeyedJaggedTensor:
    """A bag of its own for each id, after the original bags if `keep`. Keys with fewer ids end in empty bags."""
    counts = features.length_per_key()
    edges = features.offsets()[:: features.stride()]
    lengths = (torch.arange(max(*counts, 1), device=edges.device) < edges.diff().unsqueeze(1)).to(edges.dtype)
    values, weights = features.values(), features.weights_or_none()
    if keep:
        lengths = torch.cat([features.lengths().view(len(counts), -1), lengths], 1)
        values = torch.cat([ids for ids in values.split(counts) for _ in range(2)])
        if weights is not None:
            weights = torch.cat([w for part in weights.split(counts) for w in (part, torch.ones_like(part))])
        counts = [2 * count for count in counts]
    return KeyedJaggedTensor(features.keys(), values, weights, lengths.flatten(), length_per_key=counts)


def pool_single_ids(kernel: Any) -> None:
    """Make a CPU kernel for sequences look each id up as a bag of one.

    The result is the same, but FBGEMM's CPU update for sequences takes time in proportion to the
    whole table, and the one for bags only to the rows touched.
    """
    kernel.emb_module.pooling_mode = PoolingMode.SUM
    kernel.register_forward_pre_hook(_to_single_bags)
    kernel.register_forward_hook(_from_single_bags)


def _to_single_bags(kernel: nn.Module, arguments: tuple[Any, ...]) -> KeyedJaggedTensor:
    return with_single_bags(arguments[0], keep=False)


def _from_single_bags(kernel: nn.Module, arguments: tuple[Any, ...], bags: Tensor) -> Tensor:
    """[bags, keys * dim] -> [ids, dim]"""
    counts = arguments[0].length_per_key()
    slots = [torch.arange(count) * len(counts) + key for key, count in enumerate(counts)]
    return bags.view(-1, bags.shape[1] // len(counts)).index_select(0, torch.cat(slots))


def by_key(values: Tensor, counts: list[int], length: int) -> Tensor:
    """[sum(counts)] -> [length, keys], with zeros below each key's values."""
    return torch.stack([F.pad(part, (0, length - len(part))) for part in values.split(counts)], 1)
