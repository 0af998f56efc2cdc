"""Scoring and measuring rows with a sharded model."""

from collections.abc import Iterable

import numpy as np
import torch

from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.samples import Array, Samples
from dinrec.trainer.metrics import Metrics, measure
from dinrec.trainer.model import Batch, Model
from dinrec.trainer.ranks import Ranks
from dinrec.trainer.speed import kernels

# Per rank: small enough for a CPU's cache, and large enough to fill a GPU.
_EVENTS_PER_BATCH = {"cpu": 32_768, "cuda": 1_048_576}
_EVENTS_THAT_REPAY_COMPILING = 200_000
"""In one chunk: a file that fills its chunks is likely to have many."""


class Scorer:
    """Every rank passes the same chunks and scores its share of them, in float32."""

    def __init__(self, model: Model, encoding: Encoding, ranks: Ranks) -> None:
        self.model, self.encoding, self.ranks = model, encoding, ranks

    def logits(self, chunk: Samples) -> Array:
        def load(rows: Array) -> tuple[Batch, int]:
            mine = chunk.take(rows[share.of(len(rows))]).sharing_histories()
            return self.model.load(mine, share.most(len(rows))), len(rows)

        share, tower = self.ranks.share, self.model.tower
        events = len(chunk) + sum(int(history.offsets[-1]) for history in chunk.histories.values())
        batches = -(-events // (_EVENTS_PER_BATCH[self.ranks.device.type] * share.ranks))
        logits, training = [], tower.training
        tower.eval()
        with torch.no_grad(), kernels(self.ranks.device, compiled=events >= _EVENTS_THAT_REPAY_COMPILING):
            for batch, rows in ahead(load, np.array_split(np.arange(len(chunk)), max(1, min(batches, len(chunk))))):
                logits.append(self.ranks.join_shares(tower(self.model.send(batch)()), rows))
        tower.train(training)
        joined_logits = torch.cat(logits).numpy()
        if not np.isfinite(joined_logits).all():
            raise FloatingPointError("a score is not finite")
        return joined_logits

    def measure(self, chunks: Iterable[Samples]) -> Metrics:
        columns, unseen = [], np.zeros(2, np.int64)
        for chunk in chunks:
            logits = self.logits(chunk := chunk.unshared())
            if self.ranks.leads:
                columns.append((logits, chunk.label, chunk.weight, chunk.group))
                unseen += np.array([(0, 0), *self.encoding.unseen(chunk).values()]).sum(0)

        def on_leader() -> Metrics:
            if not any(weight.any() for _, _, weight, _ in columns):
                raise UserError("there are no rows to evaluate, or only rows of weight 0")
            logit, label, weight, group = map(np.concatenate, zip(*columns, strict=True))
            data = self.model.job.data
            metrics = measure(logit, label, weight, None if data and not data.group else group)
            return metrics | {"unseen_share": float(unseen[0] / max(unseen[1], 1))}

        return self.ranks.from_leader(on_leader)
