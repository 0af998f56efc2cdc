"""The GPU's way through a step. Without a GPU, its buffers, filler, kernels and tracing run without the graph."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from dinrec.inputs.loader import Loader
from dinrec.inputs.prepare import prepare
from dinrec.trainer import capture, compiling, load_job, speed, step
from dinrec.trainer.model import Model
from dinrec.trainer.ranks import joined
from dinrec.trainer.stages import stages_of
from jobs import clicks, log_job
from ranks import GPU, GPUS, on_nodes, on_ranks

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
SCHEDULE = {"train.warmup_steps": 10, "train.decay": "cosine", "train.epochs": 3}


def stand_in_for_a_gpu(compiled):
    """In a rank's own process."""
    speed.why_not_captured = lambda job, device: None
    capture.Captured._record = lambda self, work: (work(), work)
    if compiled:
        speed.why_not_compiled = lambda job, device, events: None
        step.Compiled = partial(compiling.Compiled, backend="aot_eager")


def loss_curves(job, way, steps=14):
    """Each stage's losses, number of captures and path. The steps cross an epoch's short last batch twice."""
    capture._QUANTUM = 4
    if way != "eager" and not GPU:
        stand_in_for_a_gpu(way == "compiled")
    settings = {"cuda_graph": way != "eager", "compile": way == "compiled", "strict": True, "bf16": False}
    job = job.model_copy(update={"train": job.train.model_copy(update=settings)})
    with joined() as ranks:
        data = prepare(job)
        model = Model(job, data.encoding, ranks.device)
        for tables in model.all_tables.values():
            tables.initialise([0])
            if way != "eager":
                tables.lookup.deduplicates = False
        results = []
        for stepper in map(step.Stepper, stages_of(model, Loader(data, job.train.batch_size, 0, ranks.share))):
            if way == "compiled":
                stepper.kernels.kind = "checked"
            results.append((torch.stack(list(stepper.run(0, steps))).cpu(), stepper.captured.captures, stepper.path()))
            stepper.close()
        return results


def compare(job, way, ranks, steps=14):
    """With the eager curves of one rank."""
    (expected,) = on_ranks(1, loss_curves, job, "eager", steps)
    results = on_nodes(ranks, loss_curves, job, way, steps)
    for stages in results:
        assert_close([losses for losses, _, _ in stages], [losses for losses, _, _ in expected], **CLOSE)
        assert [captures for _, captures, _ in stages] == [captures for _, captures, _ in results[0]]
        for _, captures, path in stages:
            assert 1 <= captures <= 6
            assert path["captured"]["used"] == GPU
            assert path["compiled"]["used"] == (way == "compiled")


@pytest.mark.parametrize("name", ["base", "din", "dpn"])
def test_the_captured_curve_equals_the_eager_one(job_file, name):
    compare(load_job(job_file, SCHEDULE | {"model.name": name}), "captured", 1)


def test_shared_histories_are_captured(tmp_path):
    pytest.importorskip("duckdb")
    compare(log_job(clicks(), tmp_path, {"train": {"batch_size": 64}}, ages=True), "captured", 1, steps=4)


def test_all_gpus_capture_their_collectives(job_file):
    compare(load_job(job_file, SCHEDULE | {"model.name": "dpn"}), "captured", max(2, GPUS))


@pytest.mark.parametrize("sharding", ["auto", "row_wise"])
def test_a_rank_without_samples_is_captured(job_file, sharding):
    """Shares round up, so a batch of 4 gives three ranks 2, 2 and 0."""
    settings = {"model.name": "dpn", "train.batch_size": 4, "embeddings.sharding": sharding}
    compare(load_job(job_file, settings), "captured", 3, steps=5)


@pytest.mark.parametrize(("name", "batch_size"), [("dpn", 8), ("base", 1)])
def test_the_whole_tower_compiles_with_its_kernels_and_collectives(job_file, name, batch_size):
    """A batch of 1 leaves the second rank without samples."""
    compare(load_job(job_file, {"model.name": name, "train.batch_size": batch_size}), "compiled", 2, steps=3)
