"""The GPU's way through a step. Without a GPU, its buffers, filler and tracing run with the graph itself left out."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from dinrec.embeddings import request
from dinrec.inputs.loader import Loader
from dinrec.inputs.prepare import prepare
from dinrec.models.ops.dispatch import using
from dinrec.trainer import capture, load_job, speed
from dinrec.trainer.model import Model
from dinrec.trainer.ranks import joined
from dinrec.trainer.stages import stages_of
from dinrec.trainer.step import Stepper
from ranks import on_ranks

GPU = torch.cuda.is_available()


def loss_curves(job, fast, traced=None, steps=14):
    """Each stage's losses and number of captures. The steps cross an epoch's short last batch twice."""
    capture._QUANTUM = 4
    if fast and not GPU:
        speed.recorder = lambda stage: lambda work: (work(), work)
        request._deduplicates = lambda device: False
    if traced and not GPU:
        speed.kernels = lambda *_: using(traced)
        speed.compile_tower = lambda loss, device: torch.compile(loss, backend="aot_eager", fullgraph=True)
    job = job.model_copy(update={"train": job.train.model_copy(update={"cuda_graph": fast, "compile": bool(traced)})})
    with joined() as ranks:
        data = prepare(job)
        model = Model(job, data.encoding, ranks.device)
        for tables in model.all_tables.values():
            tables.initialise([0])
        steppers = [Stepper(stage) for stage in stages_of(model, Loader(data, job.train.batch_size, 0, ranks.share))]
        losses = [torch.stack(list(stepper.run(0, steps))).cpu() for stepper in steppers]
        return losses, [stepper.captured.captures if stepper.captured else 0 for stepper in steppers]


@pytest.mark.parametrize(("name", "ranks"), [("base", 1), ("din", 1), ("dpn", 1), ("dpn", 3)])
def test_the_captured_loss_curve_equals_the_eager_one(job_file, name, ranks):
    if GPU and ranks > torch.cuda.device_count():
        pytest.skip("ranks that share a GPU are not captured")
    settings = {"model.name": name, "train.warmup_steps": 10, "train.decay": "cosine", "train.epochs": 3}
    job = load_job(job_file, settings)
    (expected, _), *_ = on_ranks(ranks, loss_curves, job, False)
    losses, captures = zip(*on_ranks(ranks, loss_curves, job, True), strict=True)
    assert_close(losses[0], expected, atol=2e-5, rtol=1e-4)
    assert 1 <= np.min(captures) <= np.max(captures) <= 6
    assert all(counts == captures[0] for counts in captures)


@pytest.mark.parametrize(("name", "kernels"), [("dpn", "checked"), ("base", "body")])
def test_the_whole_tower_traces_with_its_kernels_and_collectives(job_file, name, kernels):
    job = load_job(job_file, {"model.name": name, "train.batch_size": 8})
    (expected, _), _ = on_ranks(2, loss_curves, job, False, None, 3)
    (losses, _), _ = on_ranks(2, loss_curves, job, True, kernels, 3)
    assert_close(losses, expected, atol=2e-5, rtol=1e-4)
