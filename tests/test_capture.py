"""The GPU's way through a step. Without a GPU, its buffers, filler, kernels and tracing run without the graph."""

import pytest
from torch.testing import assert_close

from curves import loss_curves
from dinrec.trainer import load_job
from jobs import clicks, log_job, slates, write_job
from ranks import GPU, GPUS, on_nodes, on_ranks

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
SCHEDULE = {"train.warmup_steps": 10, "train.decay": "cosine", "train.epochs": 3}


def compare(job, way, ranks, steps=14):
    """With the eager curves of one rank. By default the steps cross an epoch's short last batch twice."""
    (expected,) = on_ranks(1, loss_curves, job, "eager", steps)
    results = on_nodes(ranks, loss_curves, job, way, steps)
    for stages in results:
        assert_close([losses for losses, _, _ in stages], [losses for losses, _, _ in expected], **CLOSE)
        assert [captures for _, captures, _ in stages] == [captures for _, captures, _ in results[0]]
        for _, captures, path in stages:
            assert 1 <= captures <= 6
            assert path["captured"]["used"] == GPU
            assert path["compiled"]["used"] == (way == "compiled")


def test_the_captured_curve_equals_the_eager_one(job_file):
    compare(load_job(job_file, SCHEDULE), "captured", 1)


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
def test_the_whole_tower_compiles_with_its_kernels_and_collectives(tmp_path, name, batch_size):
    """DPN's rows share histories. A batch of 1 leaves the second rank without samples."""
    job_file = write_job(tmp_path, slates(251) if name == "dpn" else None)
    compare(load_job(job_file, {"model.name": name, "train.batch_size": batch_size}), "compiled", 2, steps=3)
