"""Mini-batch aware L2 (Zhou et al., KDD 2018), as a hook in front of FBGEMM's fused optimizers."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.batched_embedding_kernel import BatchedFusedEmbedding, BatchedFusedEmbeddingBag

from dinrec.embeddings.kernels import by_key, local_kernels, local_shards, with_single_bags


def attach_mba(model: nn.Module, counts: Mapping[str, ArrayLike], strength: float) -> None:
    """Add `strength / n_j * w_j` to the gradient of each row j that a global batch touches, once.

    `model` is sharded already, and looks each table up once per step. `counts` has n_j, the number
    of training samples that contain row j, for every row of every table. A row's owner sees all
    ranks' ids, so the hook runs there and needs no exchange of its own.
    """
    for kernel in local_kernels(model):
        if not isinstance(kernel, BatchedFusedEmbedding | BatchedFusedEmbeddingBag):
            names = [table.name for table in kernel.config.embedding_tables]
            raise ValueError(f'MBA needs sharded tables with compute_kernel="fused", which {names} are not')
        hook = _Hook(kernel, counts, strength)
        if isinstance(kernel, BatchedFusedEmbeddingBag):
            kernel.register_forward_pre_hook(hook.before_bags)
            kernel.register_forward_hook(hook.after_bags)
        else:
            kernel.register_forward_hook(hook.after_sequence)


class _Hook:
    """The term is a multiple of the looked-up vector, so the tables themselves are never read."""

    def __init__(self, kernel: Any, counts: Mapping[str, ArrayLike], strength: float) -> None:
        self.bags: KeyedJaggedTensor | None = None
        """The original bags, from before their lookup until after it."""
        device, shards = kernel.emb_module.current_device, list(local_shards(kernel))
        n = np.concatenate([np.asarray(counts[name])[rows] for name, rows, _ in shards], dtype=np.float32)
        if len(n) != sum(rows.stop - rows.start for _, rows, _ in shards):
            raise ValueError(f"MBA needs a count for every row of {[name for name, _, _ in shards]}")
        self.decay = torch.from_numpy(strength / n.clip(1)).to(device)
        self.elected = torch.empty(len(n), dtype=torch.int32, device=device)
        starts = [0, *accumulate(rows.stop - rows.start for _, rows, _ in shards)]
        shard_of_key = kernel.emb_module.feature_table_map
        self.first_row = torch.tensor([starts[shard] for shard in shard_of_key], device=device)
        widths = [shards[shard][2].stop - shards[shard][2].start for shard in shard_of_key]
        self.key_of_column = torch.repeat_interleave(torch.tensor(widths)).to(device)

    def after_sequence(self, kernel: nn.Module, arguments: tuple[Any, ...], vectors: Tensor) -> None:
        if vectors.requires_grad:
            _add_to_gradient(vectors, self._factors(arguments[0]).unsqueeze(1))

    def before_bags(self, kernel: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A bag's gradient goes to all its ids, so the term goes in through extra bags of one id each."""
        if not torch.is_grad_enabled():
            return None
        bags, *others = arguments
        if bags.variable_stride_per_key():
            raise ValueError("MBA needs the same batch size for every pooled feature")
        self.bags = bags
        return with_single_bags(bags, keep=True), *others

    def after_bags(self, kernel: nn.Module, arguments: tuple[Any, ...], vectors: Tensor) -> Tensor:
        bags, self.bags = self.bags, None
        if bags is None:
            return vectors
        count = bags.stride()
        factors = by_key(self._factors(bags), bags.length_per_key(), len(vectors) - count)
        _add_to_gradient(vectors, nn.functional.pad(factors, (0, 0, count, 0))[:, self.key_of_column])
        return vectors[:count]

    def _factors(self, features: KeyedJaggedTensor) -> Tensor:
        """[ids] lambda / n_j for one occurrence of each row, and 0 for the others."""
        ids = features.values()
        per_key = features.offsets()[:: features.stride()].diff()
        rows = self.first_row.repeat_interleave(per_key, output_size=len(ids)) + ids
        # Every occurrence writes its number to its row and one of them stays. Unlike `unique`, this needs no sync.
        occurrence = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
        self.elected.scatter_(0, rows, occurrence)
        return self.decay.index_select(0, rows) * (self.elected.index_select(0, rows) == occurrence)


def _add_to_gradient(vectors: Tensor, factors: Tensor) -> None:
    weights = vectors.detach()
    vectors.register_hook(lambda gradient: torch.addcmul(gradient, factors.to(gradient.dtype), weights))
