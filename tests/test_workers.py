"""The processes that load a GPU's batches."""

import os
import signal
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten

from dinrec.inputs.errors import UserError
from dinrec.inputs.loader import Loader
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job
from dinrec.trainer.feeding import upload, upload_parcel
from dinrec.trainer.model import Model
from dinrec.trainer.stages import stages_of
from dinrec.trainer.workers import Workers
from jobs import command

CPU = torch.device("cpu")


def test_workers_give_the_batches_that_the_loader_does(job_file, alone):
    job = load_job(job_file, {"model.name": "dpn"})
    data = prepare(job)
    for stage in stages_of(Model(job, data.encoding, alone.device), Loader(data, 50, 0, alone.share)):
        with closing(Workers(stage.load, 2)) as workers:
            next(workers.map(range(20, 30)))  # training may stop with batches under way
            for step, parcel in zip(range(11), workers.map(range(11)), strict=True):
                found, structure = tree_flatten(upload_parcel(parcel, alone.device))
                expected, expected_structure = tree_flatten(upload(stage.load(step), alone.device))
                assert structure == expected_structure
                for one, other in zip(found, expected, strict=True):
                    assert (one.dtype == other.dtype and one.equal(other)) if torch.is_tensor(one) else one == other


def work(item):
    if item == 1:
        raise UserError("a bad row")
    os.kill(os.getpid(), {2: signal.SIGTERM, 3: signal.SIGKILL}[item])
    return np.arange(item)


def test_a_workers_error_and_its_death_reach_the_trainer():
    with closing(Workers(work, 1)) as workers:
        with pytest.raises(UserError, match="a bad row"):
            next(workers.map([1]))
        assert upload_parcel(next(workers.map([2])), CPU).tolist() == [0, 1], "a scheduler signals every process"
        with pytest.raises(RuntimeError, match="that loads batches has died"):
            next(workers.map([3]))


def test_workers_end_with_a_parent_that_is_killed():
    """They hold its standard output, so the command ends only when they have."""
    program = """
import os
from dinrec.trainer.workers import Workers
workers = Workers(lambda item: os.getpid(), 2)
print(*(parcel.open(None) for parcel in workers.map(range(2))), flush=True)
os.kill(os.getpid(), 9)
"""
    done = command(sys.executable, "-c", program)
    assert done.returncode == -signal.SIGKILL
    assert len(set(done.stdout.split())) == 2
