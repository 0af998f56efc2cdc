"""A job's inputs and its tower."""

import torch

from dinrec.inputs.errors import UserError
from dinrec.models.probe import check_layouts
from dinrec.models.spec import InputSpec
from dinrec.models.tower import Tower
from dinrec.trainer.job.config import Job


def input_spec(job: Job) -> InputSpec:
    spec = InputSpec.of(job, job.model.dim).with_own_tables(job.model.encoder_config.own_tables)
    if len({tables.name for tables in spec.table_sets}) < len(spec.table_sets):
        raise UserError(f"model.name: {job.model.name!r} must give the tables of each history a name of their own")
    return spec


def new_tower(job: Job) -> Tower:
    """With the initial weights that the job's seed gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.train.seed)
        tower = Tower(job.model, input_spec(job))
    try:
        check_layouts(tower)
    except ValueError as error:
        raise UserError(f"model: {job.model.name!r} with the head {job.model.head!r} can't be used: {error}") from error
    if not all(tower.spec.histories[index].own_tables for index in tower.pretrainings()):
        raise UserError(f"model.name: {job.model.name!r} pre-trains, and so needs tables of its own")
    return tower
