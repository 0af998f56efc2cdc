"""Scoring rows with a model, for validation and for a finished run."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from dinrec.inputs.candidates import encoded
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.loader import held_out
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.reading.files import Data, sources
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.scores import probability, write_scores
from dinrec.trainer.checkpoint.series import Checkpoints
from dinrec.trainer.metrics import Metrics, measure
from dinrec.trainer.model import Batch, Model
from dinrec.trainer.ranks import Ranks, joined
from dinrec.trainer.run import Run, prepare_job
from dinrec.trainer.speed import kernels, reuse_freed_memory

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


def evaluate(run: str | PathLike[str], data: Data | None = None) -> Metrics:
    """The metrics of a run's best checkpoint on `data`; by default on the job's test rows, or else its valid rows."""
    with opened(Run(run)) as scorer:
        if data is None:
            return scorer.measure(held_out_rows(Run(run), scorer.encoding))
        return scorer.measure(encoded(sources(data), scorer.model.job, scorer.encoding, labelled=True))


def predict(
    run: str | PathLike[str], data: Data, out: str | PathLike[str] | None = None, keep: Sequence[str] = ()
) -> Array | None:
    """The click probability of each row of `data`, in order.

    They are returned, or streamed to the Parquet file `out` as the column `score`, beside the columns to `keep`.
    """
    files = sources(data)
    with opened(Run(run)) as scorer:
        chunks = encoded(files, scorer.model.job, scorer.encoding, labelled=False)
        scores = (probability(scorer.logits(chunk)) for chunk in chunks)
        if out is None:
            return np.concatenate([np.empty(0), *scores])
        if scorer.ranks.leads:
            write_scores(scores, Path(out), files, keep, scorer.model.job.source)
        for _ in scores:  # the other ranks do their share
            pass
    return None


def held_out_rows(run: Run, encoding: Encoding) -> Iterator[Samples]:
    """The job's test rows, or else its valid rows."""
    job = run.job()
    if job.data and (paths := job.data.test or job.data.valid):
        return encoded(sources(paths), job, encoding, labelled=True)
    if job.events:
        run.check(job, data := prepare_job(job))
        for name in [name for name in ("test", "valid") if name in data.splits]:
            return held_out(data.splits[name], job.train.seed)
    raise UserError(f"{run.folder}: the job has neither test nor valid rows; name a file with --data")


@contextmanager
def opened(run: Run) -> Iterator[Scorer]:
    job = run.job()
    # Scoring needs no optimizer state, and any plan will do.
    job = job.model_copy(
        update={"embeddings": job.embeddings.model_copy(update={"optimizer": "sgd", "sharding": "auto", "mba": 0})}
    )
    with joined() as ranks:
        checkpoints, encoding = Checkpoints(run.checkpoints, ranks), run.encoding()
        best, _ = checkpoints.best()
        model = Model(job, encoding, ranks.device)
        best.load(model.state())
        reuse_freed_memory()
        yield Scorer(model, encoding, ranks)
