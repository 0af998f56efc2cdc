"""The step that `dinrec train` takes, and its evaluation."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from dinrec.inputs.loader import Loader, held_out
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job
from dinrec.trainer.distributed.ranks import Ranks
from dinrec.trainer.evaluation.evaluator import Evaluator
from dinrec.trainer.model.sharded import ShardedModel
from dinrec.trainer.training.stages import stages_of
from dinrec.trainer.training.step import Stepper

# As in a job of real length, which repays compiling. A fallback would be timed as if it were the fast path.
_SETTINGS = {"train.epochs": 1000, "train.decay": "none", "train.strict": True}


def steps(
    job_file: Path, ranks: Ranks, settings: Mapping[str, object], *, preloaded: bool, pretraining: bool
) -> Iterator[object]:
    """With batches `preloaded` onto the device, as the peers have theirs, or read by the real loader."""
    stage = stages_of(*_model(job_file, ranks, settings))[0 if pretraining else -1]
    stepper = Stepper(stage)
    if preloaded:
        batches = [stepper.load(step) for step in range(8)]
        stepper.load = lambda step: batches[step % len(batches)]
    return stepper.run(0, 10**9)


def evaluation(job_file: Path, ranks: Ranks) -> Iterator[object]:
    """From the stored rows to their metrics. Each batch's worth of rows counts as a step."""
    model, loader = _model(job_file, ranks, {})
    evaluator = Evaluator(model, loader.data.encoding, ranks)
    while True:
        evaluator.measure(held_out(loader.data.splits["train"], 0))
        yield from range(loader.steps_per_epoch)


def _model(job_file: Path, ranks: Ranks, settings: Mapping[str, object]) -> tuple[ShardedModel, Loader]:
    job = load_job(job_file, {**_SETTINGS, **settings})
    data = prepare(job)
    model = ShardedModel(job, data.encoding, ranks.device)
    model.initialise_tables()
    model.start_at_odds(data.splits["train"])
    return model, Loader(data, job.train.batch_size, job.train.seed, ranks.share)
