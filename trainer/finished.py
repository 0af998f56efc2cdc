"""Opening a finished run, to evaluate it or to predict with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from dinrec.inputs.candidates import encoded
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.loader import held_out
from dinrec.inputs.reading.files import Data, sources
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.scores import probability, write_scores
from dinrec.trainer.checkpoint.series import Checkpoints
from dinrec.trainer.metrics import Metrics
from dinrec.trainer.model import Model
from dinrec.trainer.ranks import joined
from dinrec.trainer.run import Run, prepare_job
from dinrec.trainer.scoring import Scorer
from dinrec.trainer.speed import reuse_freed_memory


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

    They are returned, or streamed to the file `out` as the column `score`, beside the columns to `keep`. It is
    Parquet unless its name ends in .csv or .tsv, and it replaces only earlier scores.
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
        run.check(job, data := prepare_job(job, run))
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
        ranks.barrier()  # unequal shards load minutes apart, and NCCL would not wait that long
        yield Scorer(model, encoding, ranks)
