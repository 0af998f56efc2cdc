"""`dinrec demo`"""

import os
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from dinrec import trainer
from dinrec.inputs.errors import UserError
from dinrec.launch.clicks import write_click_job
from dinrec.trainer.evaluation.metrics import relative_improvement

MODELS = ("base", "din", "dpn")


def write_demo(folder: Path | None) -> Path:
    """Generate the log, and return its job file."""
    folder = folder or Path(tempfile.mkdtemp(prefix="dinrec-demo-"))
    marker = folder / ".dinrec-demo"
    if folder.exists() and not marker.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files; choose a new or empty folder for the demo")
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    return write_click_job(folder, users=4_000)


def train_models(job_file: Path) -> None:
    """Each rank's part of the demo."""
    folder = job_file.parent
    results = {name: trainer.train(trainer.load_job(job_file, {"model.name": name}), folder / name) for name in MODELS}
    if os.environ["RANK"] != "0":
        return
    table = Table("model", "test AUC", "GAUC", "log loss", "RelaImpr", "samples/s")
    for name, result in results.items():
        test = result["test"]
        table.add_row(
            name,
            *(f"{test[metric]:.4f}" for metric in ("auc", "gauc", "logloss")),
            f"{relative_improvement(test['auc'], results['base']['test']['auc']):+.1%}",
            f"{result['train']['samples_per_second']:,.0f}",
        )
    Console().print(table)
    print(f"The job is {job_file}, and each model's run folder lies beside it.")
