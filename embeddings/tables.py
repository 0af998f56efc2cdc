"""A model's embedding tables, sharded over all ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.embeddings.kernels import local_kernels, local_shards, pool_single_ids
from dinrec.embeddings.mba import attach_mba
from dinrec.embeddings.plan import Table, plan_shards
from dinrec.embeddings.request import Request, pack
from dinrec.inputs.errors import UserError
from dinrec.inputs.samples import Array, Lists

_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
}
_INIT_BLOCK = 16_384


class Vectors(NamedTuple):
    sequences: dict[str, tuple[Tensor, ...]]
    """For each feature, [n, dim] for each array of n ids that it was asked for."""
    bags: dict[str, Tensor]
    """[stride, dim] sums."""


class Tables:
    """An EmbeddingCollection and an EmbeddingBagCollection that update themselves in the backward pass.

    Their gradients are averaged over the ranks. All ranks must make the same calls in the same order.
    """

    def __init__(self, tables: dict[str, Table], dim: int, config: EmbeddingsConfig, device: torch.device) -> None:
        if config.optimizer == "adam" and device.type == "cpu":
            raise UserError('embeddings.optimizer: FBGEMM has "adam" for GPUs only; use "rowwise_adagrad" on a CPU')
        self.config, self.dim, self.device = config, dim, device
        self._alone = dist.get_world_size() == 1
        # TorchRec turns table names into attribute names, which a column's name may not be fit for.
        self._keys = {feature: f"table{i}" for i, feature in enumerate(tables)}
        self._tables = {self._keys[feature]: table for feature, table in tables.items()}
        collections = _collections(self._tables, dim)
        # The default bounds check would train row 0 in place of a bad id.
        fused = {
            "optimizer": _OPTIMIZERS[config.optimizer],
            "learning_rate": config.lr,
            "bounds_check_mode": BoundsCheckMode.FATAL,
        }
        sharders = {
            "sequence": EmbeddingCollectionSharder(dict(fused), use_index_dedup=device.type == "cuda"),
            "pooled": EmbeddingBagCollectionSharder(dict(fused)),
        }
        plan = plan_shards(collections, sharders, self._tables, config.sharding, dim, device)
        self._sharded = DistributedModelParallel(
            collections, device=device, plan=plan, sharders=list(sharders.values()), init_data_parallel=False
        )
        self._collections = self._sharded.module
        self._sequence_kernels = list(local_kernels(self._collections["sequence"]))
        if device.type == "cpu":
            for kernel in self._sequence_kernels:
                pool_single_ids(kernel)

    def initialise(self, seed: list[int]) -> None:
        """Draw each row from its table and its global number, so that the plan doesn't show in the result."""
        for kernel in local_kernels(self._sharded):
            for (key, rows, columns), shard in zip(local_shards(kernel), kernel.split_embedding_weights(), strict=True):
                for first in range(rows.start - rows.start % _INIT_BLOCK, rows.stop, _INIT_BLOCK):
                    entropy = np.random.SeedSequence([*seed, list(self._tables).index(key), first])
                    generator = torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))
                    block = torch.empty(_INIT_BLOCK, self.dim).normal_(0, self.config.init, generator=generator)
                    start, stop = max(first, rows.start), min(first + _INIT_BLOCK, rows.stop)
                    shard[start - rows.start : stop - rows.start] = block[start - first : stop - first, columns]

    def regularise(self, strength: float) -> None:
        """Turn on mini-batch aware L2."""
        if strength:
            attach_mba(self._sharded, {key: table.counts for key, table in self._tables.items()}, strength)

    def schedule(self, step: int, factor: float) -> None:
        """Prepare for update number `step`, counted from 0, at `factor` times the learning rate."""
        for kernel in local_kernels(self._sharded):
            kernel.emb_module.set_learning_rate(self.config.lr * factor)
            # Adam's bias correction counts forward passes, which would include those of evaluation.
            kernel.emb_module.iter_cpu.fill_(step)

    def request(self, ids: dict[str, list[Array]], bags: dict[str, Lists], stride: int) -> Request:
        """Pack rows of every table. `stride` is the largest number of samples on any rank."""
        return pack(ids, bags, stride, self._keys, self.device)

    def send(self, request: Request) -> Callable[[], Vectors]:
        """Start sending the ids to their owners. The call returned looks them up, with the weights of that time."""
        sequences = self._send("sequence", request.sequences)
        bags = None if request.bags is None else self._send("pooled", request.bags)

        def receive() -> Vectors:
            found = sequences() | (bags() if bags else {})
            vectors = {feature: found[key] for feature, key in self._keys.items()}
            for feature, index in request.inverse.items():
                vectors[feature] = vectors[feature].index_select(0, index)
            return Vectors({name: vectors.pop(name).split(sizes) for name, sizes in request.pieces.items()}, vectors)

        return receive

    def _send(self, kind: str, ids: Any) -> Callable[[], dict[str, Tensor]]:
        collection = self._collections[kind]
        if self._alone and kind == "sequence":
            # One rank has nothing to exchange, so it skips TorchRec's per-step Python.
            (kernel,) = self._sequence_kernels
            return lambda: dict(zip(ids.keys(), kernel(ids).split(ids.length_per_key()), strict=True))
        context = collection.create_context()
        arriving = collection.input_dist(context, ids).wait()

        def receive() -> dict[str, Tensor]:
            found = collection.compute_and_output_dist(context, arriving.wait()).wait()
            vectors: dict[str, Tensor] = (
                found.to_dict() if kind == "pooled" else {key: jagged.values() for key, jagged in found.items()}
            )
            return vectors

        return receive

    def weights(self) -> dict[str, Any]:
        """Sharded tensors that share the live memory, named `table0`, `table1` and so on."""
        return {name.split(".")[-2]: weight for name, weight in self._sharded.state_dict().items()}

    def optimizer_state(self) -> dict[str, Any]:
        """Likewise, named `table0.momentum1` and so on. Adam's count of steps comes from `schedule` instead."""
        states = self._sharded.fused_optimizer.state_dict()["state"].values()
        return {name: slot for slots in states for name, slot in slots.items() if not name.endswith(".iter")}

    def placements(self) -> dict[str, dict[str, Any]]:
        """Each feature's sharding and ranks."""
        shards = {key: shard for plan in self._sharded.plan.plan.values() for key, shard in plan.items()}
        return {
            feature: {"sharding": shards[key].sharding_type, "ranks": list(shards[key].ranks)}
            for feature, key in self._keys.items()
        }


def _collections(tables: dict[str, Table], dim: int) -> nn.ModuleDict:
    def configs(kind: Any, pooled: bool) -> list[Any]:
        return [
            kind(
                num_embeddings=len(table.counts),
                embedding_dim=dim,
                name=key,
                feature_names=[key],
                init_fn=_leave,
            )
            for key, table in tables.items()
            if table.pooled == pooled
        ]

    meta = torch.device("meta")
    collections = nn.ModuleDict({"sequence": EmbeddingCollection(configs(EmbeddingConfig, False), device=meta)})
    if bags := configs(EmbeddingBagConfig, True):
        collections["pooled"] = EmbeddingBagCollection(bags, device=meta)
    return collections


def _leave(weight: Tensor) -> Tensor:
    """`Tables.initialise` or a checkpoint fills the table."""
    return weight
