"""The step that `dinrec train` takes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from dinrec.inputs.loader import Loader
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job
from dinrec.trainer.model import Model
from dinrec.trainer.ranks import Ranks
from dinrec.trainer.stages import stages_of
from dinrec.trainer.step import Stepper


def steps(
    job_file: Path, ranks: Ranks, settings: Mapping[str, object], *, preloaded: bool = True, stage: int = -1
) -> Iterator[object]:
    """With batches `preloaded` onto the device, as the peers have theirs, or read by the real loader."""
    job = load_job(job_file, {**settings, "train.decay": "none"})
    data = prepare(job)
    model = Model(job, data.encoding, ranks.device)
    for tables in model.all_tables.values():
        tables.initialise([0])
    trained = stages_of(model, Loader(data, job.train.batch_size, job.train.seed, ranks.share))[stage]
    if preloaded:
        batches = [trained.load(step) for step in range(8)]
        trained.load = lambda step: batches[step % len(batches)]
    return Stepper(trained).run(0, 10**9)
