"""A job's tower."""

from collections.abc import Callable

import torch

from dinrec.models.din import DIN, Base
from dinrec.models.dpn import DPN
from dinrec.models.inputs import Widths
from dinrec.trainer.job import Job

TOWERS: dict[str, Callable[..., Base | DIN]] = {"base": Base, "din": DIN, "dpn": DPN}


def widths_of(job: Job) -> Widths:
    return Widths(
        job.model.dim * len(job.named("id", "bag")) + 2 * len(job.named("number")),
        {name: job.model.dim * len(job.fields(name)) for name in job.all_histories},
        job.model.dpn.refiner_dim * len(job.refiner_fields),
    )


def new_tower(job: Job) -> Base | DIN:
    """With the initial weights that the job's seed gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.train.seed)
        return TOWERS[job.model.name](job.model, widths_of(job))
