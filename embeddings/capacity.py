"""How much memory tables take, and whether a cluster has it."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.system.limits import available_memory, memory_limit

USABLE = 0.85
"""The share of memory that tables may take. The rest is for the tower and the activations."""
_MBA_BYTES = 8
_CACHE_INDEX_BYTES = 4
"""For every row of a host table, FBGEMM notes on the GPU which table it belongs to."""
_CACHE_SLOT_BYTES = 16
"""Beside each cached vector, FBGEMM keeps its row's number and the time of its last use."""


class Cluster(NamedTuple):
    ranks: int
    per_node: int
    device: str
    memory: int
    """Bytes of each rank's device. On CPUs, its share of the node's memory."""
    host_memory: int
    """Each rank's share of its node's memory."""

    @staticmethod
    def current(device: torch.device) -> "Cluster":
        ranks, per_node = dist.get_world_size(), _ranks_per_node()
        memory = host = memory_limit() // per_node
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory // -(-per_node // torch.cuda.device_count())
        return Cluster(ranks, per_node, device.type, memory, host)


def spare_host_memory() -> float:
    """This rank's share of the bytes that are free now, less the part that is kept for the activations."""
    reserved = (1 - USABLE) * memory_limit()
    return (available_memory() - reserved) / _ranks_per_node()


def _ranks_per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))


class Footprint(NamedTuple):
    device: float
    host: float

    def plus(self, other: "Footprint") -> "Footprint":
        return Footprint(self.device + other.device, self.host + other.host)


def footprint(rows: int, columns: int, config: EmbeddingsConfig, device: str) -> Footprint:
    """Bytes of a shard, with its optimizer state and MBA's counts."""
    weights = rows * columns * (2 if config.precision == "float16" else 4)
    state = 4 * rows * {"sgd": 0, "rowwise_adagrad": 1, "adagrad": columns, "adam": 2 * columns}[config.optimizer]
    mba = rows * _MBA_BYTES * (config.mba != 0)
    if config.memory != "host" or device != "cuda":
        return Footprint(weights + state + mba, 0)
    cache = config.cached_share * (weights + rows * _CACHE_SLOT_BYTES) + rows * _CACHE_INDEX_BYTES
    if config.optimizer == "rowwise_adagrad":  # FBGEMM keeps row-wise state on the GPU, wherever the table is.
        return Footprint(cache + state + mba, weights)
    return Footprint(cache + mba, weights + state)


def require_room(needs: Mapping[int, Footprint], cluster: Cluster, config: EmbeddingsConfig) -> None:
    """Refuse tables that don't fit, given each rank's `needs`, and say what would make them."""
    for place, has in enumerate((cluster.memory, cluster.host_memory)):
        worst, total = max(need[place] for need in needs.values()), sum(need[place] for need in needs.values())
        if worst <= USABLE * has:
            continue
        enough = -int(-total // (USABLE * has))
        gpus = cluster.device == "cuda"
        remedies = [
            (f"use at least {enough} ranks of this size", enough > cluster.ranks),
            ('set embeddings.sharding = "row_wise"', config.sharding != "row_wise" and enough <= cluster.ranks),
            ('set embeddings.precision = "float16"', config.precision != "float16"),
            ('set embeddings.optimizer = "rowwise_adagrad"', config.optimizer in ("adagrad", "adam")),
            ('set embeddings.memory = "host"', gpus and config.memory != "host"),
            ("lower model.dim, or give the largest features a hash or a min_count", True),
        ]
        raise UserError(
            f"embeddings: the tables need {worst / 2**30:,.1f} GiB of {'GPU' if gpus and not place else 'host'} memory "
            f"on a rank that can spare {USABLE * has / 2**30:,.1f}. To make them fit, "
            + "; or ".join(remedy for remedy, applies in remedies if applies)
        )
