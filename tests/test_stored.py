"""What each released format stored still opens, scores the same and trains on."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from dinrec.serving import Scorer
from dinrec.trainer import export, load_job, predict, train
from dinrec.trainer.run import FORMAT, Run


@pytest.mark.parametrize("kind", ["rows", "log"])
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_and_export_open(tmp_path, number, kind):
    with tarfile.open(Path(__file__).with_name("stored") / f"format-{number}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / kind
    expected, run, rows = json.loads((folder / "expected.json").read_text()), folder / "run", folder / "test.parquet"
    if number == 1:
        assert Run(run).job().source.reading_format == Scorer(folder / "model").schema.source.reading_format == 1
    export(run, folder / "again", with_histories=True)
    for scores in (predict(run, rows), Scorer(folder / "model").score(rows), Scorer(folder / "again").score(rows)):
        assert scores == pytest.approx(expected["stopped"], abs=1e-5)
    assert train(load_job(folder / "job.toml", expected["settings"]), run)["train"]["resumed_from"] == 4
    assert predict(run, rows) == pytest.approx(expected["finished"], abs=2e-2 if torch.cuda.is_available() else 1e-3)
