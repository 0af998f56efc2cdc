"""What ranks exchange in a training step, counted from the plan."""

from collections.abc import Mapping
from typing import NamedTuple

from dinrec.embeddings.plan import Plan
from dinrec.models.layers.dice import Dice
from dinrec.models.tower import Tower
from dinrec.trainer.job.config import Job

_ID_BYTES = 8
_ID_COLLECTIVES = 3
"""TorchRec sends the sizes, the lengths and the ids."""


class Traffic(NamedTuple):
    sent: float
    """Bytes that a rank sends, on average, if no id occurs twice."""
    collectives: int


def traffic(job: Job, plans: Mapping[str, Plan], tower: Tower, ranks: int) -> Traffic:
    if ranks == 1:
        return Traffic(0, 0)
    samples, sent, collectives = job.train.batch_size / ranks, 0.0, 0
    frozen = [tower.spec.histories[index].own_tables for index in tower.pretrainings()]
    for tables in tower.spec.table_sets:
        # Vectors come back, and unless the table is frozen their gradients go out.
        plan, dim, trips = plans[tables.key], tables.dim, 1 if tables in frozen else 2
        exchanges = set()
        for feature, placement in plan.placements().items():
            table, copies = plan.tables[plan.keys[feature]], len(placement["ranks"])
            exchanges.add((table.pooled, placement["sharding"]))
            vectors = table.lookups if not table.pooled else copies if placement["sharding"] == "row_wise" else 1
            ids = table.lookups * (copies if placement["sharding"] == "column_wise" else 1)
            sent += samples * (ids * _ID_BYTES + trips * vectors * dim * 4) * (ranks - 1) / ranks
        collectives += len(exchanges) * (_ID_COLLECTIVES + trips)
    trained = sum(p.numel() for p in tower.click_parameters().values())
    dice = sum(isinstance(layer, Dice) for layer in tower.modules())
    return Traffic(sent + 2 * 4 * trained * (ranks - 1) / ranks, collectives + 2 * dice + 1)
