"""What each released format stored still opens, scores the same and trains on."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import examples.own_encoder  # noqa: F401  (it registers `dot`)
from dinrec.serving import Scorer
from dinrec.trainer import export, load_job, predict, train
from dinrec.trainer.run.folder import Run
from dinrec.trainer.run.formats import FORMAT
from jobs import last_checkpoint

CLOSE = 2e-2 if torch.cuda.is_available() else 1e-3


def unpacked(archive, part, tmp_path):
    """A folder with a job, its run after four steps, and what the release that wrote them scored."""
    with tarfile.open(Path(__file__).with_name("stored") / f"{archive}.tar.xz") as opened:
        opened.extractall(tmp_path, filter="data")
    return tmp_path / part, json.loads((tmp_path / part / "expected.json").read_text())


@pytest.mark.parametrize("kind", ["rows", "log"])
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_and_export_open(tmp_path, number, kind):
    folder, expected = unpacked(f"format-{number}", kind, tmp_path)
    run, rows = folder / "run", folder / "test.parquet"
    if number == 1:
        assert Run(run).job().source.reading_format == Scorer(folder / "model").schema.source.reading_format == 1
    for scores in (predict(run, rows), Scorer(folder / "model").score(rows)):
        assert scores == pytest.approx(expected["stopped"], abs=1e-5)
    if number == 1:  # Tracing a tower is slow, and the oldest format passes through every migration.
        export(run, folder / "again", with_histories=True)
        assert Scorer(folder / "again").score(rows) == pytest.approx(expected["stopped"], abs=1e-5)
    assert train(load_job(folder / "job.toml", expected["settings"]), run)["train"]["resumed_from"] == 4
    assert predict(run, rows) == pytest.approx(expected["finished"], abs=CLOSE)


@pytest.mark.parametrize("kind", ["rows", "log"])
def test_a_new_run_learns_what_format_2s_release_did(tmp_path, kind):
    folder, expected = unpacked("format-2", kind, tmp_path)
    train(load_job(folder / "job.toml", expected["settings"] | {"train.max_steps": 4}), folder / "new")
    assert predict(folder / "new", folder / "test.parquet") == pytest.approx(expected["stopped"], abs=CLOSE / 10)


@pytest.mark.parametrize("part", ["slates", "own-tower"])
def test_a_stored_run_goes_on_with_none_of_its_settings_given(tmp_path, part):
    """One is DPN in mid pre-training, on rows that new runs share. The other's tower has become the example encoder."""
    folder, expected = unpacked("format-2-more", part, tmp_path)
    run, rows = folder / "run", folder / "test.parquet"
    assert predict(run, rows) == pytest.approx(expected["stopped"], abs=1e-5)
    job = folder / "job.toml"
    job.write_text(job.read_text().partition("[model]")[0])
    assert train(load_job(job), run)["train"]["resumed_from"] == 4
    assert predict(run, rows) == pytest.approx(expected["finished"], abs=CLOSE)


def test_a_stored_run_is_a_warm_start(tmp_path):
    folder, expected = unpacked("format-2", "rows", tmp_path)
    frozen = {"train.warm_start": folder / "run", "train.max_steps": 1, "train.lr": 1e-9, "embeddings.lr": 1e-9}
    train(load_job(folder / "job.toml", expected["settings"] | frozen), folder / "warm")
    old, new = last_checkpoint(folder / "run"), last_checkpoint(folder / "warm")
    for prefix, part, name in [
        ("optimizers.train.trained", "encoders.0.patterns", "unit.mlp.first.weight"),
        ("optimizers.pretrain.trained", "encoders.0.patterns.refiner", "position"),
    ]:
        assert_close(new[f"{prefix}.{part}.{name}"], old[f"{prefix}.{name}"])
    assert_close(new["refiner_tables.table0"], old["refiner_tables.table0"])
