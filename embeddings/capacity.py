"""How much memory tables take, and whether a cluster has it."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.inputs.errors import UserError

USABLE = 0.85
"""The share of memory that tables may take. The rest is for the tower and the activations."""
_MBA_BYTES = 8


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
        ranks = dist.get_world_size()
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        memory = host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // per_node
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory // -(-per_node // torch.cuda.device_count())
        return Cluster(ranks, per_node, device.type, memory, host)


class Footprint(NamedTuple):
    device: float
    host: float


def footprint(rows: int, columns: int, config: EmbeddingsConfig, device: str) -> Footprint:
    """Bytes of a shard, with its optimizer state and MBA's counts."""
    weights = rows * columns * (2 if config.precision == "float16" else 4)
    state = 4 * rows * {"sgd": 0, "rowwise_adagrad": 1, "adagrad": columns, "adam": 2 * columns}[config.optimizer]
    mba = rows * _MBA_BYTES * (config.mba != 0)
    if config.memory == "host" and device == "cuda":
        return Footprint(config.cached_share * weights + mba + 4 * rows, weights + state)
    return Footprint(weights + state + mba, 0)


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
