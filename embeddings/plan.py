"""Which rank holds which part of each table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan

from dinrec.inputs.errors import UserError
from dinrec.inputs.samples import Array

_RESERVED = 0.15
"""The share of memory that the planner leaves to the tower and the activations."""


class Table(NamedTuple):
    """What there is to know about a feature's table before it exists."""

    counts: Array
    """[rows] the number of training samples that contain each row."""
    pooled: bool = False
    lookups: float = 1.0
    """Ids per sample, for the planner."""


def plan_shards(
    collections: nn.ModuleDict,
    sharders: dict[str, Any],
    tables: dict[str, Table],
    sharding: str,
    dim: int,
    device: torch.device,
) -> ShardingPlan:
    """A plan in which every table has the fused kernel: MBA would never see a data-parallel one."""
    if sharding == "auto" and dist.get_world_size() > 1:
        return fold_onto_gpus(_ask_planner(collections, list(sharders.values()), tables, device), device)
    return fold_onto_gpus(_as_told(collections, sharders, tables, sharding, dim, device), device)


def fold_onto_gpus(plan: ShardingPlan, device: torch.device) -> ShardingPlan:
    """TorchRec assumes a GPU for each rank. Where there are fewer, ranks take them in turn."""
    if device.type == "cuda":
        for table in (table for module in plan.plan.values() for table in module.values()):
            for shard in table.sharding_spec.shards:
                gpu = shard.placement.device().index % torch.cuda.device_count()
                shard.placement = type(shard.placement)(f"rank:{shard.placement.rank()}/cuda:{gpu}")
    return plan


def _as_told(
    collections: nn.ModuleDict,
    sharders: dict[str, Any],
    tables: dict[str, Table],
    sharding: str,
    dim: int,
    device: torch.device,
) -> ShardingPlan:
    """The largest table goes first, each to the ranks that hold least."""
    ranks = dist.get_world_size()
    load = [0] * ranks
    choices = {}
    for name in sorted(tables, key=lambda name: -len(tables[name].counts)):
        lightest = sorted(range(ranks), key=load.__getitem__)
        fits = sharding != "row_wise" or _fills_row_shards(tables[name], ranks)
        choices[name] = _placement(sharding if fits else "table_wise", lightest, dim)
        load[lightest[0]] += len(tables[name].counts)
    return ShardingPlan(
        {
            kind: construct_module_sharding_plan(
                collection,
                {name: choices[name] for name in tables if tables[name].pooled == (kind == "pooled")},
                sharder=sharders[kind],
                local_size=get_local_size(ranks),
                world_size=ranks,
                device_type=device.type,
            )
            for kind, collection in collections.items()
        }
    )


def _fills_row_shards(table: Table, ranks: int) -> bool:
    """FBGEMM's update reads past its arrays on a shard without rows, so a tiny table stays on one rank."""
    return -(-len(table.counts) // ranks) * (ranks - 1) < len(table.counts)


def _placement(sharding: str, ranks: Sequence[int], dim: int) -> Callable[..., Any]:
    if sharding == "row_wise":
        return row_wise(compute_kernel="fused")
    if sharding == "column_wise":
        shards = max(n for n in range(1, len(ranks) + 1) if dim % (4 * n) == 0)
        return column_wise(ranks=sorted(ranks[:shards]), compute_kernel="fused")
    return table_wise(rank=ranks[0], compute_kernel="fused")


def _ask_planner(
    collections: nn.ModuleDict, sharders: list[Any], tables: dict[str, Table], device: torch.device
) -> ShardingPlan:
    ranks = dist.get_world_size()
    memory = {"hbm_cap": torch.cuda.get_device_properties(device).total_memory} if device.type == "cuda" else {}
    planner = EmbeddingShardingPlanner(
        topology=Topology(ranks, device.type, local_world_size=get_local_size(ranks), **memory),
        constraints={
            name: ParameterConstraints(
                sharding_types=["table_wise", *["row_wise"] * _fills_row_shards(table, ranks)],
                compute_kernels=["fused"],
                pooling_factors=[table.lookups],
            )
            for name, table in tables.items()
        },
        storage_reservation=FixedPercentageStorageReservation(_RESERVED),
        stats=[],
        debug=False,
    )
    try:
        return planner.collective_plan(collections, sharders, dist.group.WORLD)
    except PlannerError as error:
        raise UserError(
            f"embeddings: the tables don't fit on {ranks} ranks. Add ranks, lower model.dim, "
            f"or give the largest features a hash or a min_count.\n{error}"
        ) from error
