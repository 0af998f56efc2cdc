"""A model's embedding tables, sharded over all ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed import DistributedModelParallel

from dinrec.embeddings.capacity import Cluster
from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.embeddings.kernels import local_kernels, local_shards, pool_single_ids
from dinrec.embeddings.mba import attach_mba
from dinrec.embeddings.plan import Plan, Table, fold_onto_gpus
from dinrec.embeddings.request import Fields, Request, pack
from dinrec.inputs.errors import UserError
from dinrec.inputs.samples import Lists

_INIT_BLOCK = 16_384


class Vectors(NamedTuple):
    groups: list[Tensor]
    """[n, features * dim] for each `Fields` of n ids."""
    bags: list[Tensor]
    """[stride, dim] sums, for each bag."""


class Tables:
    """An EmbeddingCollection and an EmbeddingBagCollection that update themselves in the backward pass.

    Their gradients are averaged over the ranks. All ranks must make the same calls in the same order.
    """

    def __init__(self, tables: dict[str, Table], dim: int, config: EmbeddingsConfig, device: torch.device) -> None:
        if config.optimizer == "adam" and device.type == "cpu":
            raise UserError('embeddings.optimizer: FBGEMM has "adam" for GPUs only; use "rowwise_adagrad" on a CPU')
        self.config, self.dim, self.device = config, dim, device
        self._alone = dist.get_world_size() == 1
        self.plan = plan = Plan(tables, dim, config, Cluster.current(device))
        self._keys, self._tables = plan.keys, plan.tables
        dist.broadcast_object_list(shards := [plan.shards])  # machines may differ in memory, and so in their plans
        plan.shards = fold_onto_gpus(shards[0], device)
        self._sharded = DistributedModelParallel(
            plan.collections,
            device=device,
            plan=plan.shards,
            sharders=[*plan.sharders.values()],
            init_data_parallel=False,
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

    def request(self, groups: list[Fields], bags: dict[str, Lists], stride: int) -> Request:
        """Pack rows of every table. `stride` is the largest number of samples on any rank."""
        return pack(groups, bags, stride, self._keys, self.device)

    def send(self, request: Request) -> Callable[[], Vectors]:
        """Start sending the ids to their owners. The call returned looks them up, with the weights of that time."""
        ids, bags = request.sequences, request.bags
        # One rank has nothing to exchange, so it skips TorchRec's per-step Python.
        sequences = None if self._alone else self._exchange("sequence", ids)
        pooled = None if bags is None else self._exchange("pooled", bags)

        def receive() -> Vectors:
            if sequences is None:
                (kernel,) = self._sequence_kernels
                vectors = kernel(ids)
            else:
                found = sequences()
                vectors = torch.cat([found[key].values() for key in ids.keys()])  # noqa: SIM118
            sums = pooled().to_dict() if pooled else {}
            return Vectors(_arranged(vectors, request), [sums[key] for key in self._keys.values() if key in sums])

        return receive

    def _exchange(self, kind: str, ids: Any) -> Callable[[], Any]:
        collection = self._collections[kind]
        context = collection.create_context()
        arriving = collection.input_dist(context, ids).wait()
        return lambda: collection.compute_and_output_dist(context, arriving.wait()).wait()

    def weights(self) -> dict[str, Any]:
        """Sharded tensors that share the live memory, named `table0`, `table1` and so on.

        GPU caches are written back and emptied first, so that the tensors are fit to read and to overwrite.
        """
        for kernel in local_kernels(self._sharded) if self.plan.cached else []:
            kernel.emb_module.flush()
            kernel.emb_module.reset_cache_states()
        return {name.split(".")[-2]: weight for name, weight in self._sharded.state_dict().items()}

    def optimizer_state(self) -> dict[str, Any]:
        """Likewise, named `table0.momentum1` and so on. Adam's count of steps comes from `schedule` instead."""
        states = self._sharded.fused_optimizer.state_dict()["state"].values()
        return {name: slot for slots in states for name, slot in slots.items() if not name.endswith(".iter")}


def _arranged(vectors: Tensor, request: Request) -> list[Tensor]:
    """The vectors of `request.sequences`, laid out as its groups."""
    if request.places is not None:
        return [
            vectors.index_select(0, places).view(length, len(keys) * vectors.shape[1])
            for places, (keys, length) in zip(request.places, request.groups, strict=True)
        ]
    order = [(key, i) for key in request.sequences.keys() for i, (keys, _) in enumerate(request.groups) if key in keys]  # noqa: SIM118
    pieces = dict(zip(order, vectors.split([request.groups[i][1] for _, i in order]), strict=True))
    return [torch.cat([pieces[key, i] for key in keys], 1) for i, (keys, _) in enumerate(request.groups)]
