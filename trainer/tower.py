"""A job's tower."""

import torch

from dinrec.models.inputs import Widths
from dinrec.models.registry import tower_class
from dinrec.models.tower import Tower
from dinrec.trainer.job import Job


def widths_of(job: Job) -> Widths:
    return Widths(
        job.model.dim * len(job.named("id", "bag")) + 2 * len(job.named("number")),
        {name: job.model.dim * len(job.fields(name)) for name in job.all_histories},
        job.model.dpn.refiner_dim * len(job.refiner_fields),
    )


def new_tower(job: Job) -> Tower:
    """With the initial weights that the job's seed gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.train.seed)
        return tower_class(job.model.name)(job.model, widths_of(job))
