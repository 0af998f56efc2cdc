"""Which rank holds which part of each table. Planning needs neither the tables nor the cluster to exist."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

from dinrec.embeddings.capacity import USABLE, Cluster, Footprint, footprint, require_room
from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.inputs.samples import Array

_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
}

# These warn about how TorchRec is called and how it calls torch, which no user can act on.
for _noisy in ("torch.fx._symbolic_trace", "torchrec.distributed.planner.types"):
    logging.getLogger(_noisy).addFilter(lambda record: record.levelno >= logging.ERROR)
warnings.filterwarnings("ignore", "`_get_pg_default_device`|Multiple backends", module="torchrec")


class Table(NamedTuple):
    """What there is to know about a feature's table before it exists."""

    counts: Array
    """[rows] the number of training samples that contain each row."""
    pooled: bool = False
    lookups: float = 1.0
    """Ids per sample, for the planner."""


class Plan:
    """Every table gets a fused kernel: MBA would never see a data-parallel one."""

    def __init__(self, tables: dict[str, Table], dim: int, config: EmbeddingsConfig, cluster: Cluster) -> None:
        # TorchRec turns table names into attribute names, which a column's name may not be fit for.
        self.keys = {feature: f"table{i}" for i, feature in enumerate(tables)}
        self.tables = {self.keys[feature]: table for feature, table in tables.items()}
        self._dim, self._config, self._cluster = dim, config, cluster
        self.cached = config.memory == "host" and cluster.device == "cuda"
        self._kernel = "fused_uvm_caching" if self.cached else "fused"
        self.collections = self._collections()
        fused = {
            "optimizer": _OPTIMIZERS[config.optimizer],
            "learning_rate": config.lr,
            "bounds_check_mode": BoundsCheckMode.FATAL,  # the default would train row 0 in place of a bad id
            **({"cache_load_factor": config.cached_share} if self.cached else {}),
        }
        self.sharders = {
            "sequence": EmbeddingCollectionSharder(dict(fused), use_index_dedup=cluster.device == "cuda"),
            "pooled": EmbeddingBagCollectionSharder(dict(fused)),
        }
        automatic = config.sharding == "auto" and cluster.ranks > 1
        self.shards: ShardingPlan = self._from_planner() if automatic else self._as_told(config.sharding)
        if automatic and max(need.device for need in self.needs().values()) > USABLE * cluster.memory:
            self.shards = self._as_told("row_wise")  # the planner knows nothing of MBA's memory
        require_room(self.needs(), cluster, config)
        if cluster.device == "cpu":
            self._separate_history_tables()

    def _separate_history_tables(self) -> None:
        """A CPU kernel pads each table's ids to the most that any has, so tables of one id a sample get their own.

        TorchRec gives tables one kernel only if their options agree, and this option means nothing on a CPU.
        """
        for key, sharding in self.shards.plan["sequence"].items():
            sharding.enforce_hbm = False if self.tables[key].lookups > 1 else None

    def placements(self) -> dict[str, dict[str, Any]]:
        """Each feature's sharding and ranks."""
        return {name: {"sharding": s.sharding_type, "ranks": list(s.ranks)} for name, s in self._by_feature().items()}

    def needs(self, *features: str) -> dict[int, Footprint]:
        """Each rank's bytes for these features' tables, or for all."""
        needs: dict[int, Footprint] = defaultdict(lambda: Footprint(0, 0))
        for feature, sharding in self._by_feature().items():
            for shard in sharding.sharding_spec.shards if feature in (features or self.keys) else []:
                rank, (rows, columns) = shard.placement.rank(), shard.shard_sizes
                more = footprint(rows, columns, self._config, self._cluster.device)
                needs[rank] = needs[rank].plus(more)
        return needs

    def _by_feature(self) -> dict[str, Any]:
        shardings = {key: sharding for plan in self.shards.plan.values() for key, sharding in plan.items()}
        return {feature: shardings[key] for feature, key in self.keys.items()}

    def _collections(self) -> nn.ModuleDict:
        precision = DataType.FP16 if self._config.precision == "float16" else DataType.FP32

        def configs(kind: Any, pooled: bool) -> list[Any]:
            return [
                kind(len(table.counts), self._dim, key, precision, [key], init_fn=_leave)
                for key, table in self.tables.items()
                if table.pooled == pooled
            ]

        meta = torch.device("meta")
        collections = nn.ModuleDict({"sequence": EmbeddingCollection(configs(EmbeddingConfig, False), device=meta)})
        if bags := configs(EmbeddingBagConfig, True):
            collections["pooled"] = EmbeddingBagCollection(bags, device=meta)
        return collections

    def _as_told(self, sharding: str) -> ShardingPlan:
        """The largest table goes first, each to the ranks that hold least."""
        cluster, load, choices = self._cluster, [0] * self._cluster.ranks, {}
        for key, table in sorted(self.tables.items(), key=lambda pair: -len(pair[1].counts)):
            lightest = sorted(range(cluster.ranks), key=load.__getitem__)
            fits = sharding != "row_wise" or self._fills_row_shards(table)
            choices[key] = self._placement(sharding if fits else "table_wise", lightest)
            load[lightest[0]] += len(table.counts)
        return ShardingPlan(
            {
                kind: construct_module_sharding_plan(
                    collection,
                    {key: choices[key] for key, table in self.tables.items() if table.pooled == (kind == "pooled")},
                    sharder=self.sharders[kind],
                    local_size=cluster.per_node,
                    world_size=cluster.ranks,
                    device_type=cluster.device,
                )
                for kind, collection in self.collections.items()
            }
        )

    def _fills_row_shards(self, table: Table) -> bool:
        """FBGEMM's update reads past its arrays on a shard without rows, so a tiny table stays on one rank."""
        return -(-len(table.counts) // self._cluster.ranks) * (self._cluster.ranks - 1) < len(table.counts)

    def _placement(self, sharding: str, ranks: Sequence[int]) -> Callable[..., Any]:
        if sharding == "row_wise":
            return row_wise(compute_kernel=self._kernel)
        if sharding == "column_wise":
            shards = max(n for n in range(1, len(ranks) + 1) if self._dim % (4 * n) == 0)
            return column_wise(ranks=sorted(ranks[:shards]), compute_kernel=self._kernel)
        return table_wise(rank=ranks[0], compute_kernel=self._kernel)

    def _from_planner(self) -> ShardingPlan:
        """TorchRec's choice between row-wise and table-wise, or row-wise if it finds none that fits."""
        cluster = self._cluster
        caps = {"hbm_cap": cluster.memory if cluster.device == "cuda" else 0, "ddr_cap": cluster.host_memory}
        constraints = {
            key: ParameterConstraints(
                sharding_types=["table_wise", *["row_wise"] * self._fills_row_shards(table)],
                compute_kernels=[self._kernel],
                pooling_factors=[table.lookups],
            )
            for key, table in self.tables.items()
        }
        planner = EmbeddingShardingPlanner(
            topology=Topology(cluster.ranks, cluster.device, local_world_size=cluster.per_node, **caps),
            constraints=constraints,
            storage_reservation=FixedPercentageStorageReservation(1 - USABLE),
            stats=[],
            debug=False,
        )
        try:
            return planner.plan(self.collections, list(self.sharders.values()))
        except PlannerError:
            return self._as_told("row_wise")


def joint_needs(plans: Iterable[Plan]) -> dict[int, Footprint]:
    """Each rank's bytes for the tables of all these plans."""
    needs: dict[int, Footprint] = defaultdict(lambda: Footprint(0, 0))
    for plan in plans:
        for rank, more in plan.needs().items():
            needs[rank] = needs[rank].plus(more)
    return needs


def fold_onto_gpus(plan: ShardingPlan, device: torch.device) -> ShardingPlan:
    """TorchRec assumes that a node's rank i has GPU i. Ranks may share GPUs, or the caller may have chosen others."""
    if device.type == "cuda":
        gpus = [device.index] * dist.get_world_size()
        dist.all_gather_object(gpus, device.index)
        for table in (table for module in plan.plan.values() for table in module.values()):
            for shard in table.sharding_spec.shards:
                rank = shard.placement.rank()
                shard.placement = type(shard.placement)(f"rank:{rank}/cuda:{gpus[rank]}")
    return plan


def _leave(weight: Tensor) -> Tensor:
    """`Tables.initialise` or a checkpoint fills the table."""
    return weight
