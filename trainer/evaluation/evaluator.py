"""Scoring and measuring rows with a sharded model."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.system.prefetch import prefetched
from dinrec.models.ops.dispatch import REFERENCE
from dinrec.trainer.distributed.ranks import Ranks
from dinrec.trainer.evaluation.metrics import Metrics, measure
from dinrec.trainer.model.model import Batch, Model
from dinrec.trainer.model.upload import upload
from dinrec.trainer.training.shortcuts import Kernels
from dinrec.trainer.training.speed import kernel_mode

# Per rank: small enough for a CPU's cache, and large enough to fill a GPU.
_EVENTS_PER_BATCH = {"cpu": 32_768, "cuda": 1_048_576}
_EVENTS_THAT_REPAY_COMPILING = 200_000
"""In one chunk: a file that fills its chunks is likely to have many."""


class Evaluator:
    """Every rank passes the same chunks and scores its share of them, in float32."""

    def __init__(self, model: Model, encoding: Encoding, ranks: Ranks) -> None:
        self.model, self.encoding, self.ranks = model, encoding, ranks
        self._kernels = Kernels(kernel_mode(ranks.device), model.job.train.strict, None).choice
        self.featurizer = source_of(model.job).featurizer(encoding)

    def logits(self, chunk: Samples) -> Array:
        return self._joined([(logits, len(rows)) for rows, logits in self._scored([chunk])])

    def measure(self, chunks: Iterable[Samples]) -> Metrics:
        shares, columns, unseen = [], [], np.zeros(2, np.int64)
        cold = Counter[str]()
        for rows, logits in self._scored(chunks):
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
            metrics = measure(logit, label, weight, group if self.model.job.has_groups else None)
            metrics |= {f"unseen_candidates/{name}": count / len(label) for name, count in cold.items()}
            return metrics | {"unseen_share": float(unseen[0] / max(unseen[1], 1))}

        return self.ranks.from_leader(on_leader)

    def _scored(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, Tensor]]:
        """Each batch's rows, with the logits of this rank's share. Nothing here waits for the device."""
        tower = self.model.tower
        training = tower.training
        tower.eval()
        try:
            for rows, batch, large in prefetched(self._load, self._batches(chunks)):
                tower.use_kernels(self._kernels if large or self.ranks.device.type == "cuda" else REFERENCE)
                with torch.no_grad():
                    logits = tower(self.model.inputs(batch, self.model.send(batch.queries))).logits
                yield rows, logits
        finally:
            tower.train(training)

    def _batches(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, bool]]:
        """Each batch's rows, and whether they come from a large chunk."""
        for chunk in filter(len, chunks):
            events = len(chunk) + sum(int(chunk.history_lengths(name).sum()) for name in chunk.histories)
            count = min(len(chunk), -(-events // (_EVENTS_PER_BATCH[self.ranks.device.type] * self.ranks.size)))
            for start, stop in pairwise(len(chunk) * number // count for number in range(count + 1)):
                yield chunk.between(start, stop), events >= _EVENTS_THAT_REPAY_COMPILING

    def _load(self, batch: tuple[Samples, bool]) -> tuple[Samples, Batch, bool]:
        rows, large = batch
        share = self.ranks.share.of(len(rows))
        mine = rows.between(share.start, share.stop)
        packed = self.model.pack(mine, self.ranks.share.largest(len(rows)), shared=mine.shares_histories)
        return rows, upload(packed, self.ranks.device), large

    def _joined(self, shares: list[tuple[Tensor, int]]) -> Array:
        """Of all ranks, on the host."""
        joined = [self.ranks.join_shares(logits, rows) for logits, rows in shares]
        logits = torch.cat([torch.empty(0), *joined]).numpy()
        if not np.isfinite(logits).all():
            raise FloatingPointError("a score is not finite")
        return logits
