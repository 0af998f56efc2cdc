"""The `dinrec` command. Imports wait until a command needs them, so that help and mistakes answer at once."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from dinrec import trainer
from dinrec.inputs.errors import UserError
from dinrec.trainer.process import describe, run_rank, show_log

app = typer.Typer(
    help="Train DIN and DPN click models on sharded embedding tables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job's TOML file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Ranks = Annotated[int, typer.Option("--nproc", min=1, max=256, help="Ranks on this machine, usually one per GPU.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the job.")]


def _column(help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="COL", help=help)


@app.command()
def init(
    file: Annotated[str, typer.Argument(help="Impression rows or an event log: a file, folder, glob or URL.")],
    label: Annotated[str | None, _column("The column of 0s and 1s.")] = None,
    user: Annotated[str | None, _column("The user, which GAUC groups by.", "--group", "--user")] = None,
    item: Annotated[str | None, _column("An event log's item.")] = None,
    time: Annotated[str | None, _column("An event log's time.")] = None,
    items: Annotated[str | None, typer.Option(metavar="FILE", help="A table with a row per item.")] = None,
    history: Annotated[list[str] | None, typer.Option(metavar="LIST=COL", help="A list and the ids it holds.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B,...", help="Names for a file without a header.")] = None,
) -> None:
    """Guess a job from a sample of a file, and print it."""
    from dinrec.inputs.guess.draft import Hints
    from dinrec.inputs.guess.job import guess_job

    histories = dict(pair.partition("=")[::2] for pair in history or [])
    hints = Hints(label, user, item, time, items, histories, columns.split(",") if columns else None)
    print(guess_job(file, hints), end="")


@app.command()
def prepare(job_file: JobFile, settings: Settings = None) -> None:
    """Encode a job's data ahead of training, and sum it up. This needs no GPU."""
    from rich.console import Console

    from dinrec.inputs.prepare import prepare
    from dinrec.inputs.summary import summarise
    from dinrec.trainer.job import parse_overrides

    Console().print(*summarise(prepare(trainer.load_job(job_file, parse_overrides(settings or [])))))


@app.command()
def train(
    job_file: JobFile,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder. The same command again resumes.")],
    ranks: Ranks = 1,
    settings: Settings = None,
) -> None:
    """Train a job."""
    from dinrec.inputs.prepare import prepare
    from dinrec.trainer.job import parse_overrides
    from dinrec.trainer.run import Run

    job = trainer.load_job(job_file, parse_overrides(settings or []))
    Run(out).check(job)
    prepare(job)
    _launch(partial(_call, "train", job, out), ranks)


@app.command()
def evaluate(
    run: RunFolder,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Labelled rows; the job's test rows if unset.")
    ] = None,
    ranks: Ranks = 1,
) -> None:
    """Print the metrics of a run's best checkpoint as JSON."""
    _check_inputs(run, data)
    _launch(partial(_call, "evaluate", run, data, show=True), ranks)


@app.command()
def predict(
    run: RunFolder,
    data: Annotated[str, typer.Argument(metavar="FILE", help="The rows to score.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A Parquet file for the column `score`.")],
    ranks: Ranks = 1,
) -> None:
    """Score each row of a file, in order."""
    _check_inputs(run, data)
    _launch(partial(_call, "predict", run, data, out), ranks)


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="Where the data and runs go; a new folder if unset.")] = None,
) -> None:
    """Train DIN and DPN on two ranks, on a generated click log."""
    from dinrec.launch.demo import train_models, write_demo

    _launch(partial(train_models, write_demo(out)), 2)


@app.command()
def doctor() -> None:
    """Check the installed versions, the devices and a real step on two ranks."""
    from dinrec.launch.doctor import examine

    raise typer.Exit(examine())


def main() -> None:
    show_log()
    try:
        app()
    except UserError as error:
        message, code = describe(error)
        print(message, file=sys.stderr)
        sys.exit(code)


def _check_inputs(run: Path, data: str | None) -> None:
    from dinrec.inputs.reading.files import find
    from dinrec.trainer.run import Run

    Run(run).job()
    find([data] if data else [])


def _launch(work: Callable[[], object], ranks: int) -> None:
    from dinrec.trainer.stack import check_stack

    check_stack()
    from dinrec.launch.local import spawn
    from dinrec.trainer.ranks import launcher_store

    if ranks > 1:
        raise typer.Exit(spawn(work, ranks))
    run_rank(work, *launcher_store())


def _call(function: str, *arguments: object, show: bool = False) -> None:
    """By name, so that the process that only starts the ranks never loads TorchRec."""
    result = getattr(trainer, function)(*arguments)
    if show and os.environ.get("RANK", "0") == "0":
        print(json.dumps(result, indent=2))
