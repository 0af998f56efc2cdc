"""Opening a finished run, to evaluate it or to predict with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from dinrec.embeddings.capacity import Cluster, footprint, require_room
from dinrec.embeddings.plain import PlainTables
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.loader import held_out
from dinrec.inputs.reading.files import Data, files_of
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.scores import probability, write_scores
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.system.memory import reuse_freed_memory
from dinrec.trainer.distributed.ranks import Ranks, joined
from dinrec.trainer.evaluation.evaluator import Evaluator
from dinrec.trainer.evaluation.metrics import Metrics
from dinrec.trainer.job.config import Job
from dinrec.trainer.model.model import Model
from dinrec.trainer.model.tower import new_tower
from dinrec.trainer.run.checkpoint.series import Checkpoints
from dinrec.trainer.run.folder import Run, prepare_job


def evaluate(run: str | PathLike[str], data: Data | None = None) -> Metrics:
    """The metrics of a run's best checkpoint on `data`; by default on the job's test rows, or else its valid rows."""
    with opened(Run(run)) as evaluator:
        if data is None:
            return evaluator.measure(held_out_rows(Run(run), evaluator))
        return evaluator.measure(evaluator.featurizer.rows(files_of(data), labelled=True))


def predict(
    run: str | PathLike[str], data: Data, out: str | PathLike[str] | None = None, keep: Sequence[str] = ()
) -> Array | None:
    """The click probability of each row of `data`, in order.

    They are returned, or streamed to the file `out` as the column `score`, beside the columns to `keep`. It is
    Parquet unless its name ends in .csv or .tsv, and it replaces only earlier scores.
    """
    files = files_of(data)
    with opened(Run(run)) as evaluator:
        chunks = evaluator.featurizer.rows(files)
        scores = (probability(evaluator.logits(chunk)) for chunk in chunks)
        if out is None:
            return np.concatenate([np.empty(0), *scores])
        if evaluator.ranks.leads:
            write_scores(scores, Path(out), files, keep, evaluator.model.job.source)
        for _ in scores:  # the other ranks do their share
            pass
    return None


def held_out_rows(run: Run, evaluator: Evaluator) -> Iterator[Samples]:
    """The job's test rows, or else its valid rows."""
    job = run.job()
    paths = source_of(job).held_out_paths()
    if paths:
        return evaluator.featurizer.rows(files_of(paths), labelled=True)
    if paths is None:
        data = prepare_job(job, run)
        run.check(job, data)
        for name in [name for name in ("test", "valid") if name in data.splits]:
            return held_out(data.splits[name], job.train.seed)
    raise UserError(f"{run.folder}: the job has neither test nor valid rows; name a file with --data")


@contextmanager
def opened(run: Run) -> Iterator[Evaluator]:
    job = run.job()
    # Scoring needs no optimizer state, and any plan will do.
    job = job.model_copy(
        update={"embeddings": job.embeddings.model_copy(update={"optimizer": "sgd", "sharding": "auto", "mba": 0})}
    )
    with joined() as ranks:
        checkpoints, encoding = Checkpoints(run.checkpoints, ranks), run.encoding()
        best, _ = checkpoints.best()
        model = _empty_model(job, encoding, ranks)
        best.load(model.state())
        reuse_freed_memory()
        ranks.barrier()  # unequal shards load minutes apart, and NCCL would not wait that long
        yield Evaluator(model, encoding, ranks)


def _empty_model(job: Job, encoding: Encoding, ranks: Ranks) -> Model:
    if ranks.size > 1 or ranks.device.type != "cpu":
        from dinrec.trainer.model.sharded import ShardedModel  # only this needs TorchRec

        return ShardedModel(job, encoding, ranks.device)
    tower, config = new_tower(job), job.embeddings
    rows = {each.key: {n: len(encoding.vocabularies[n]) for n in each.features} for each in tower.spec.table_sets}
    floats = sum(each.dim * sum(rows[each.key].values()) for each in tower.spec.table_sets)
    require_room({0: footprint(floats, 1, config, "cpu")}, Cluster.current(ranks.device), config)
    tables = {each.key: PlainTables(rows[each.key], each.dim, config.precision) for each in tower.spec.table_sets}
    return Model(job, tower, tables, ranks.device)
