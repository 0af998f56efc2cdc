"""Tables from day to day, in less memory, and on clusters that are only planned."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

from dinrec.embeddings.capacity import USABLE, Cluster
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.keys import keys_of
from dinrec.inputs.loader import Loader
from dinrec.launch.plan import show_plan
from dinrec.trainer import evaluate, load_job, train
from dinrec.trainer.distributed.ranks import joined
from dinrec.trainer.model.sharded import ShardedModel
from dinrec.trainer.model.traffic import traffic
from dinrec.trainer.run.folder import Run, prepare_job
from dinrec.trainer.training.stages import ClickStage
from dinrec.trainer.training.step import Stepper
from jobs import changed, last_checkpoint, rows, write_job
from ranks import on_ranks


@pytest.mark.parametrize(("sharding", "optimizer"), [("row_wise", "rowwise_adagrad"), ("column_wise", "adagrad")])
def test_a_warm_start_keeps_known_ids_and_adds_new_ones(tmp_path, sharding, optimizer):
    settings = {"model.name": "dpn", "data.valid": None, "embeddings": {"sharding": sharding, "optimizer": optimizer}}
    train(load_job(write_job(tmp_path / "monday"), settings), tmp_path / "first")
    # Today's rows hold item 7 and new ones, and none of yesterday's others.
    today = changed(
        rows(40), item=[7, 100, 101, 102] * 10, clicked=[[]] * 40, clicked_category=[[]] * 40, bought=[[]] * 40
    )
    settings |= {"train.warm_start": tmp_path / "first", "train.max_steps": 1, "train.lr": 1e-9}
    on_ranks(3, train, load_job(write_job(tmp_path / "tuesday", today), settings), tmp_path / "second")

    old, new = (Run(tmp_path / name).encoding().vocabularies["item"] for name in ("first", "second"))
    before, after = (last_checkpoint(tmp_path / name) for name in ("first", "second"))
    absent, seven = (keys_of(pa.array(ids)) for ids in ([i for i in range(60) if i != 7], [7]))
    assert len(new) == len(old) + 3
    assert new.counts[new.rows(seven)] == old.counts[old.rows(seven)] + 10
    assert np.array_equal(new.counts[new.rows(absent)], old.counts[old.rows(absent)])
    for name in ("tables.table0", "refiner_tables.table0", "optimizers.train.tables.table0.momentum1"):
        assert torch.equal(after[name][new.rows(absent)], before[name][old.rows(absent)])
    assert_close(*(state["optimizers.train.trained.head.mlp.first.weight"] for state in (after, before)))
    with pytest.raises(UserError, match=r"has another model: model.dim was 12 and is now 8"):
        train(load_job(tmp_path / "tuesday/job.toml", settings | {"model.dim": 8}), tmp_path / "third")


def test_half_precision_tables_train_alike_and_resume(job_file, tmp_path):
    expected = train(load_job(job_file), tmp_path / "full")["test"]["logloss"]
    on_ranks(2, train, load_job(job_file, {"embeddings.precision": "float16", "train.max_steps": 5}), tmp_path / "half")
    result = train(load_job(job_file, {"embeddings.precision": "float16"}), tmp_path / "half")
    assert last_checkpoint(tmp_path / "half")["tables.table0"].dtype == torch.float16
    assert evaluate(tmp_path / "half")["logloss"] == pytest.approx(result["test"]["logloss"])
    assert result["test"]["logloss"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tables_in_host_memory_train_and_resume_like_those_on_the_gpu(job_file, tmp_path):
    train(load_job(job_file), tmp_path / "device")
    for steps in (5, None):
        train(load_job(job_file, {"embeddings.memory": "host", "train.max_steps": steps}), tmp_path / "host")
    assert_close(last_checkpoint(tmp_path / "host"), last_checkpoint(tmp_path / "device"), atol=2e-4, rtol=1e-3)


def test_clipping_bounds_the_towers_gradient(job_file, tmp_path):
    train(load_job(job_file, {"train.clip_norm": 1e-3, "train.max_steps": 1}), tmp_path)
    moments = [tensor.flatten() for name, tensor in last_checkpoint(tmp_path).items() if name.endswith(".exp_avg")]
    assert torch.cat(moments).norm() == pytest.approx(0.1 * 1e-3, rel=1e-3)


BILLION = {"item": 10**9, "category": 1000, "tags": 1000}


def test_a_plan_for_a_billion_ids(job_file, capsys):
    job = load_job(job_file, {"model.dim": 64, "data.train": "not-read.parquet"})
    show_plan(job, "8x8", "h100", 1024, BILLION)
    (item,) = [line for line in capsys.readouterr().out.splitlines() if "1,000,000,000" in line]
    assert all(word in item for word in ("row_wise", "0-63", f"{1e9 / 64 * (64 * 4 + 4 + 8) / 2**30:.2f}"))
    with pytest.raises(UserError, match=r"need 124.8 GiB of GPU memory.*at least 4 ranks.*float16.*host"):
        show_plan(job, "1x2", "h100", 1024, BILLION)
    show_plan(
        load_job(job_file, {"model.dim": 64, "embeddings": {"memory": "host", "sharding": "row_wise"}}),
        "1x2",
        "h100",
        1024,
        BILLION,
    )
    shown = capsys.readouterr().out
    cache = 0.2 * (64 * 4 + 8 + 8) + 4  # FBGEMM's lxu_cache_weights, lxu_cache_state, lxu_state, cache_index_table_map
    assert f"The fullest GPU holds {5e8 * (cache + 4 + 8) / 2**30:.2f} GiB" in shown
    assert f"{5e8 * 64 * 4 / 2**30:.2f} GiB in host memory" in shown


@pytest.mark.parametrize("gpu", ["t4", "v100"])
def test_no_plan_is_made_for_a_gpu_that_cant_run(job_file, gpu):
    with pytest.raises(UserError, match="a GPU that dinrec runs on"):
        show_plan(load_job(job_file), "1x2", gpu, 1024, BILLION)


def test_tables_that_cant_fit_are_refused_before_training(job_file, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "current", lambda device: Cluster(1, 1, device.type, 1000, 1000))
    with pytest.raises(UserError, match="To make them fit"):
        train(load_job(job_file), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_dpns_two_sets_of_tables_must_fit_together(job_file, alone, monkeypatch):
    job = load_job(job_file, {"model.name": "dpn"})
    encoding = prepare_job(job).encoding
    larger = ShardedModel(job, encoding, alone.device).main_tables.plan.needs()[0].device
    monkeypatch.setattr(Cluster, "current", lambda device: Cluster(1, 1, device.type, 1.01 * larger / USABLE, 10**9))
    with pytest.raises(UserError, match="To make them fit"):
        ShardedModel(job, encoding, alone.device)


def collectives_in_a_step(job):
    with joined() as ranks:
        data = prepare_job(job)
        model = ShardedModel(job, data.encoding, ranks.device)
        steps, begun = Stepper(ClickStage(model, Loader(data, 50, 0, ranks.share))).run(0, 5), []
        for _ in range(3):
            next(steps)
            begun.append(torch.distributed.group.WORLD._get_sequence_number_for_group())
        plans = {kind: tables.plan for kind, tables in model.tables.items()}
        return begun[2] - begun[1], traffic(job, plans, model.tower, ranks.size).collectives


@pytest.mark.parametrize(("name", "sharding"), [("din", "row_wise"), ("dpn", "table_wise")])
def test_the_planned_collectives_are_those_of_a_real_step(job_file, name, sharding):
    job = load_job(job_file, {"model.name": name, "embeddings.sharding": sharding})
    (real, planned), _ = on_ranks(2, collectives_in_a_step, job)
    assert planned == real
