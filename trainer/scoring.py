"""Scoring and measuring rows with a sharded model."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.samples import Array, Samples
from dinrec.models.ops.dispatch import using
from dinrec.trainer.feeding import upload
from dinrec.trainer.metrics import Metrics, measure
from dinrec.trainer.model import Batch, Model
from dinrec.trainer.ranks import Ranks
from dinrec.trainer.shortcuts import Kernels

# Per rank: small enough for a CPU's cache, and large enough to fill a GPU.
_EVENTS_PER_BATCH = {"cpu": 32_768, "cuda": 1_048_576}
_EVENTS_THAT_REPAY_COMPILING = 200_000
"""In one chunk: a file that fills its chunks is likely to have many."""


class Scorer:
    """Every rank passes the same chunks and scores its share of them, in float32."""

    def __init__(self, model: Model, encoding: Encoding, ranks: Ranks) -> None:
        self.model, self.encoding, self.ranks = model, encoding, ranks
        self._kernels = Kernels(ranks.device, model.job.train.strict, None)

    def logits(self, chunk: Samples) -> Array:
        return self._joined([(logits, len(rows)) for rows, logits in self._scored([chunk.unshared()])])

    def measure(self, chunks: Iterable[Samples]) -> Metrics:
        shares, columns, unseen = [], [], np.zeros(2, np.int64)
        cold = Counter[str]()
        for rows, logits in self._scored(chunk.unshared() for chunk in chunks):
            shares.append((logits, len(rows)))
            if self.ranks.leads:
                columns.append((rows.label, rows.weight, rows.group))
                unseen += np.array([(0, 0), *self.encoding.unseen(rows).values()]).sum(0)
                cold.update(self.encoding.unseen_candidates(rows))
        logit = self._joined(shares)

        def on_leader() -> Metrics:
            if not any(weight.any() for _, weight, _ in columns):
                raise UserError("there are no rows to evaluate, or only rows of weight 0")
            label, weight, group = map(np.concatenate, zip(*columns, strict=True))
            data = self.model.job.data
            metrics = measure(logit, label, weight, None if data and not data.group else group)
            metrics |= {f"unseen_candidates/{name}": count / len(label) for name, count in cold.items()}
            return metrics | {"unseen_share": float(unseen[0] / max(unseen[1], 1))}

        return self.ranks.from_leader(on_leader)

    def _scored(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, Tensor]]:
        """Each batch's rows, with the logits of this rank's share. Nothing here waits for the device."""
        tower = self.model.tower
        training = tower.training
        tower.eval()
        try:
            for rows, batch, large in ahead(self._load, self._batches(chunks)):
                kernels = self._kernels.in_use() if large or self.ranks.device.type == "cuda" else using("body")
                with torch.no_grad(), kernels:
                    logits = tower(self.model.send(batch)())
                yield rows, logits
        finally:
            tower.train(training)

    def _batches(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, bool]]:
        """Each batch's rows, and whether they come from a large chunk."""
        for chunk in filter(len, chunks):
            events = len(chunk) + sum(int(history.offsets[-1]) for history in chunk.histories.values())
            count = min(len(chunk), -(-events // (_EVENTS_PER_BATCH[self.ranks.device.type] * self.ranks.size)))
            for start, stop in pairwise(len(chunk) * number // count for number in range(count + 1)):
                yield chunk.between(start, stop), events >= _EVENTS_THAT_REPAY_COMPILING

    def _load(self, batch: tuple[Samples, bool]) -> tuple[Samples, Batch, bool]:
        rows, large = batch
        share = self.ranks.share.of(len(rows))
        mine = rows.between(share.start, share.stop).sharing_histories()
        packed = self.model.pack(mine, self.ranks.share.most(len(rows)))
        return rows, upload(packed, self.ranks.device), large

    def _joined(self, shares: list[tuple[Tensor, int]]) -> Array:
        """Of all ranks, on the host."""
        joined = [self.ranks.join_shares(logits, rows) for logits, rows in shares]
        logits = torch.cat([torch.empty(0), *joined]).numpy()
        if not np.isfinite(logits).all():
            raise FloatingPointError("a score is not finite")
        return logits
