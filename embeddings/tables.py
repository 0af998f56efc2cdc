"""A model's embedding tables, sharded over all ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel

from dinrec.embeddings.capacity import Cluster, require_room
from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.embeddings.exchange import Exchange
from dinrec.embeddings.kernels import local_kernels, local_shards
from dinrec.embeddings.mba import attach_mba
from dinrec.embeddings.plan import Plan, Table, fold_onto_gpus, joint_needs
from dinrec.inputs.errors import UserError

_INIT_BLOCK = 16_384


class Tables:
    """An EmbeddingCollection and an EmbeddingBagCollection that update themselves in the backward pass.

    Their gradients are averaged over the ranks. `beside` has the model's other plans, and `mba` is MBA's lambda.
    """

    def __init__(
        self,
        tables: dict[str, Table],
        dim: int,
        config: EmbeddingsConfig,
        device: torch.device,
        beside: Sequence[Plan] = (),
        mba: float = 0,
    ) -> None:
        if config.optimizer == "adam" and device.type == "cpu":
            raise UserError('embeddings.optimizer: FBGEMM has "adam" for GPUs only; use "rowwise_adagrad" on a CPU')
        self.config, self.dim, self.device = config, dim, device
        cluster = Cluster.current(device)
        self.plan = plan = Plan(tables, dim, config, cluster)
        require_room(joint_needs([*beside, plan]), cluster, config)
        shards = [plan.shards]
        dist.broadcast_object_list(shards)  # machines may differ in memory, and so in their plans
        plan.shards = fold_onto_gpus(shards[0], device)
        self._sharded = DistributedModelParallel(
            plan.collections,
            device=device,
            plan=plan.shards,
            sharders=[*plan.sharders.values()],
            init_data_parallel=False,
        )
        self.exchange = Exchange(self._sharded, plan, device)
        self.query, self.send = self.exchange.query, self.exchange.send
        if mba:
            attach_mba(self._sharded, {key: table.counts for key, table in plan.tables.items()}, mba)

    def initialise(self, seed: list[int]) -> None:
        """Draw each row from its table and its global number, so that the plan doesn't show in the result."""
        for kernel in local_kernels(self._sharded):
            for (key, rows, columns), shard in zip(local_shards(kernel), kernel.split_embedding_weights(), strict=True):
                for first in range(rows.start - rows.start % _INIT_BLOCK, rows.stop, _INIT_BLOCK):
                    entropy = np.random.SeedSequence([*seed, list(self.plan.tables).index(key), first])
                    generator = torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))
                    block = torch.empty(_INIT_BLOCK, self.dim).normal_(0, self.config.init, generator=generator)
                    start, stop = max(first, rows.start), min(first + _INIT_BLOCK, rows.stop)
                    shard[start - rows.start : stop - rows.start] = block[start - first : stop - first, columns]

    def schedule(self, step: int, factor: float) -> None:
        """Prepare for update number `step`, counted from 0, at `factor` times the learning rate."""
        for kernel in local_kernels(self._sharded):
            kernel.emb_module.set_learning_rate(self.config.lr * factor)
            # Adam's bias correction counts forward passes, which would include those of evaluation.
            kernel.emb_module.iter_cpu.fill_(step)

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
