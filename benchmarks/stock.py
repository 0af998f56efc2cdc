"""Stock TorchRec: a sharded EmbeddingCollection with a fused optimizer, and DIN as people write it."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

from benchmarks.shapes import CATEGORIES, DIM, USERS, Shape, impressions
from dinrec.embeddings.plan import fold_onto_gpus
from dinrec.trainer.distributed.ranks import Ranks

FEATURES = {"item": ["item", "items"], "category": ["category", "categories"], "user": ["user"]}
KEYS = [key for keys in FEATURES.values() for key in keys]


def on_device(table: pa.Table, ranks: Ranks) -> dict[str, Tensor]:
    arrays = {name: np.array(table[name]) for name in ("user", "item", "category")}
    arrays |= {name: np.array(table[name].combine_chunks().flatten()) for name in ("items", "categories")}
    arrays["lengths"] = np.array(table["items"].combine_chunks().value_lengths())
    arrays["label"] = np.array(table["label"], np.float32)
    return {name: torch.tensor(array, device=ranks.device) for name, array in arrays.items()}


def batches_on_device(shape: Shape, ranks: Ranks) -> list[dict[str, Tensor]]:
    mine = ranks.share.of(shape.batch_size)
    return [on_device(impressions(shape, shape.batch_size, seed)[mine], ranks) for seed in range(8)]


def keyed(batch: dict[str, Tensor], shape: Shape) -> dict[str, Tensor]:
    """With what a KeyedJaggedTensor and padding need."""
    lengths = batch["lengths"]
    return batch | {
        "values": torch.cat([batch[key] for key in KEYS]),
        "all_lengths": torch.cat([torch.ones_like(lengths) if key in FEATURES else lengths for key in KEYS]),
        "mask": torch.arange(shape.max_length, device=lengths.device) < lengths.unsqueeze(1),
    }


class Dice(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.alpha = nn.BatchNorm1d(width, eps=1e-8, affine=False), nn.Parameter(torch.zeros(width))

    def forward(self, s: Tensor) -> Tensor:
        p = self.norm(s).sigmoid()
        return s * (p + (1 - p) * self.alpha.to(s.dtype))


class Tower(nn.Module):
    def __init__(self, padded: bool) -> None:
        super().__init__()
        self.padded = padded
        self.attention, self.head = (
            nn.Sequential(nn.Linear(width, a), Dice(a), nn.Linear(a, b), Dice(b), nn.Linear(b, 1))
            for width, a, b in ((8 * DIM, 80, 40), (5 * DIM, 200, 80))
        )

    def forward(self, user: Tensor, candidate: Tensor, events: Tensor, where: Tensor, label: Tensor) -> Tensor:
        """`where` is a mask if the events are padded, and otherwise each event's sample."""
        target = candidate.unsqueeze(1).expand_as(events) if self.padded else candidate.index_select(0, where)
        weights = self.attention(torch.cat([target, events, target - events, target * events], -1).flatten(0, -2))
        if self.padded:
            interest = ((weights.view_as(where) * where).unsqueeze(2) * events).sum(1)
        else:
            interest = torch.zeros_like(candidate).index_add(0, where, weights * events)
        logits = self.head(torch.cat([user, candidate, interest], 1))
        return F.binary_cross_entropy_with_logits(logits.squeeze(1).float(), label)


def sharded_tables(shape: Shape, ranks: Ranks) -> nn.Module:
    rows = {"item": shape.items, "category": CATEGORIES, "user": USERS}
    configs = [EmbeddingConfig(rows[name], DIM, name, feature_names=keys) for name, keys in FEATURES.items()]
    tables = EmbeddingCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.01})
    places = {name: table_wise(rank=i % ranks.size, compute_kernel="fused") for i, name in enumerate(FEATURES)}
    sharder = EmbeddingCollectionSharder()
    shards = construct_module_sharding_plan(tables, places, sharder, ranks.size, ranks.size, ranks.device.type)
    plan = fold_onto_gpus(ShardingPlan({"": shards}), ranks.device)
    return DistributedModelParallel(tables, device=ranks.device, plan=plan, sharders=[sharder])


def steps(
    shape: Shape,
    ranks: Ranks,
    *,
    padded: bool,
    compiled: bool,
    graphs: bool,
    batches: Iterator[dict[str, Tensor]] | None = None,
) -> Iterator[object]:
    """By default on eight batches in turn, which lie on the device already."""
    tables, tower = sharded_tables(shape, ranks), Tower(padded).to(ranks.device)
    adam = torch.optim.Adam(tower.parameters(), fused=True)
    if compiled:
        tower.compile(dynamic=not padded, mode="reduce-overhead" if graphs else None)
    if ranks.size > 1:
        tower = nn.parallel.DistributedDataParallel(tower)
    for batch in batches or cycle([keyed(batch, shape) for batch in batches_on_device(shape, ranks)]):
        counts = [len(batch[key]) for key in KEYS]
        found = tables(KeyedJaggedTensor(KEYS, batch["values"], lengths=batch["all_lengths"], length_per_key=counts))
        candidate, events = (
            torch.cat([found[key].values() for key in keys], 1)
            for keys in (("item", "category"), ("items", "categories"))
        )
        if padded:
            events = torch.ops.fbgemm.jagged_2d_to_dense(events, found["items"].offsets(), shape.max_length)
        where = batch["mask"] if padded else torch.repeat_interleave(batch["lengths"], output_size=len(events))
        with torch.autocast(ranks.device.type, torch.bfloat16, enabled=ranks.device.type == "cuda"):
            loss = tower(found["user"].values(), candidate, events, where, batch["label"])
        adam.zero_grad()
        loss.backward()
        yield adam.step()
