"""Store what this release writes, for later ones to open: `python tests/stored/record.py`, once per new format."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

sys.path.append(str(Path(__file__).parent.parent))

from dinrec.trainer import export, load_job, predict, train
from dinrec.trainer.run.formats import FORMAT
from jobs import clicks, write_job

LOG = """\
[events]
path = "test.parquet"
user = "user"
item = "item"
time = "time"
item_features = ["category"]
behaviour = "kind"
ages = true

[model]
dim = 4
attention_layers = [6]
head_layers = [6]

[train]
epochs = 2
batch_size = 100
"""


def record(job_file, settings):
    """A run that stopped early, its export, its scores, and its scores once it has finished."""
    folder, rows = job_file.parent, job_file.with_name("test.parquet")
    train(load_job(job_file, settings | {"train.max_steps": 4}), folder / "run")
    export(folder / "run", folder / "model", "float32", with_histories=True)
    shutil.copytree(folder / "run", finished := folder / "finished")
    train(load_job(job_file, settings), finished)
    scores = {"stopped": predict(folder / "run", rows).tolist(), "finished": predict(finished, rows).tolist()}
    (folder / "expected.json").write_text(json.dumps({"settings": settings, **scores}))
    shutil.rmtree(finished)
    shutil.rmtree(folder / "run/tensorboard")
    for resolved in (folder / "run/job.toml", folder / "run/run.json"):
        resolved.write_text(resolved.read_text().replace(str(folder), ".."))


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"format-{FORMAT}")
    with tempfile.TemporaryDirectory() as name:
        (log := Path(name, "log")).mkdir()
        pq.write_table(pa.Table.from_pylist(clicks(20)), log / "test.parquet")
        (log / "job.toml").write_text(LOG)
        record(log / "job.toml", {})
        small = {"model.name": "dpn", "model.dim": 4, "model.dpn.refiner_dim": 4, "model.dpn.pretrain_epochs": 0.5}
        record(write_job(Path(name, "rows")), small)
        shutil.make_archive(str(target), "xztar", name, owner="root", group="root")
