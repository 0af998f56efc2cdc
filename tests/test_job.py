import pytest

from dinrec.inputs.errors import UserError
from dinrec.trainer import load_job
from dinrec.trainer.distributed.versions import mismatch
from dinrec.trainer.job.loading import parse_overrides


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epocs=3", "train.epocs: unknown key; did you mean epochs"),
        ("modle.name=din", "modle: unknown key; did you mean model"),
        ("model.batch_size=3", "did you mean train.batch_size"),
        ("features.item.hsah=3", "features.item.hsah: unknown key; did you mean hash"),
        ("model.dpn.windows=3", "did you mean window"),
        ("train.epochs=three", "train.epochs: input should be a valid integer, found 'three'"),
        ("train.epochs=0", "train.epochs: input should be greater"),
        ("embeddings.lr=nan", "embeddings.lr: input should be a finite number"),
        ("model.name=dien", "model.name: 'dien' is not among .*'base', 'din', .*'dpn'"),
        ("model.head=din", "model.head: 'din' is not among 'cross', 'mlp'"),
        ("model.corss.layers=2", "model.corss: unknown key; did you mean cross"),
        ("model.cross.layers=0", "model.cross.layers: input should be greater"),
        ("model.patterns=3", "did you mean model.dpn.patterns"),
        ("model.din.window=3", "model.din.window: unknown key"),
        ("model.dim=18", "model.dim: must be a multiple of 4, as FBGEMM requires; use 16 or 20"),
        ("model.dpn.keep=6", "keep = 6 can't exceed window = 5"),
        ("model.dpn.history=views", "model.dpn.history: 'views' is not among"),
        ("embeddings.sharding=column_wise", 'choose optimizer = "adagrad"'),
        ("histories.clicks.columns.clicked=tags", "histories.clicks.columns.clicked: 'tags' is not among the id"),
        ("features.label.kind=number", "the label can't also be a feature"),
        ("features.age.hash=4", "features.age.kind: this is required"),
        ("data.label.name=x", "label is a value, not a section"),
        ('data.label=""', "data.label: must name a column"),
        ("train.epochs", "expected KEY=VALUE"),
    ],
)
def test_mistakes_are_named(job_file, setting, message):
    with pytest.raises(UserError, match=message):
        load_job(job_file, parse_overrides([setting]))


def test_paths_in_set_start_from_the_current_folder(job_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = load_job(job_file, parse_overrides(['data.train=["a.csv", "s3://b/c"]', 'train={warm_start="monday"}']))
    assert (job.data.train, job.train.warm_start) == ([f"{tmp_path}/a.csv", "s3://b/c"], f"{tmp_path}/monday")
    assert job.data.valid == [f"{job_file.parent}/valid.parquet"]


def test_broken_toml_is_named_with_its_line(tmp_path):
    (tmp_path / "job.toml").write_text("[data]\ntrain = train.parquet\n")
    with pytest.raises(UserError, match=r"job.toml: .*line 2"):
        load_job(tmp_path / "job.toml")


def test_a_resolved_job_reads_back_the_same_from_anywhere(job_file, tmp_path):
    job = load_job(job_file, parse_overrides(["model.name=dpn", "model.head_layers=[4, 2]", "embeddings.lr=1"]))
    assert (job.model.name, job.model.head_layers, job.embeddings.lr) == ("dpn", [4, 2], 1)
    assert job.data.train == [str(job_file.parent / "train.parquet")]
    (tmp_path / "job.toml").write_text(job.to_toml())
    assert load_job(tmp_path / "job.toml") == job


@pytest.mark.parametrize(
    ("versions", "driver", "repair"),
    [
        ({"fbgemm-gpu-cpu": "1.8.0"}, False, None),
        ({"torch": "2.11.0+cu128", "fbgemm-gpu": "1.6.0", "torchrec": "1.6.1"}, True, None),
        ({"fbgemm-gpu-cpu": "1.9.0"}, False, "fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0"),
        ({"fbgemm-gpu": "1.8.0"}, True, "fbgemm-gpu-cpu==1.8.0"),
        ({"fbgemm-gpu": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}, False, "pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu"),
        ({"torch": "2.14.1", "fbgemm-gpu": "1.8.0"}, True, "fbgemm-gpu==1.9.0 torchrec==1.9.2"),
        ({}, False, "fbgemm-gpu-cpu==1.8.0"),
    ],
)
def test_mismatched_builds_get_the_command_that_repairs_them(versions, driver, repair):
    message = mismatch({"torch": "2.13.0+cpu", "torchrec": "1.8.0"} | versions, driver=driver)
    assert repair in message if repair else message is None


def test_a_job_that_nothing_can_stop_early_trains_for_fewer_epochs(job_file):
    log = {"path": "log.csv", "user": "u", "item": "i", "time": "t"}
    epochs = [load_job({"events": log | {"split": s}}).train.epochs for s in ("last", [5, 9], 9, "none")]
    assert epochs == [10, 10, 4, 4]
    assert load_job(job_file, {"train": {}}).train.epochs == 10
    assert load_job(job_file, {"train": {}, "data.valid": None}).train.epochs == 4
    assert load_job(job_file, {"train": {"epochs": 10}, "data.valid": None}).train.epochs == 10
