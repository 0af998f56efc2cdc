"""The `dinrec` command. Imports wait until a command needs them, so that help and mistakes answer at once."""

import atexit
import gc
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dinrec import trainer
from dinrec.inputs.errors import UserError
from dinrec.trainer.distributed.process import describe, run_rank, show_log

app = typer.Typer(
    help="Train DIN and DPN click models on sharded embedding tables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job's TOML file.")]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or its URL.")]
Ranks = Annotated[int, typer.Option("--nproc", min=1, max=256, help="Ranks on this machine, usually one per GPU.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the job.")]


def _column(help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="COL", help=help)


def _mark(help: str) -> Any:
    return typer.Option(metavar="TEXT", help=help, parser=_unescaped)


def _unescaped(text: str) -> str:
    """A tab or a control character is hard to type, so \\t and \\x01 stand for them."""
    return re.sub(r"\\(t|x[0-9a-fA-F]{2})", lambda escape: escape[0].encode().decode("unicode_escape"), text)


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
    no_label: Annotated[bool, typer.Option("--no-label", help="Every row of the log is a positive.")] = False,
    ignore: Annotated[list[str] | None, _column("A column to leave out.")] = None,
    separator: Annotated[str | None, _mark("What stands between columns, such as ' ' or '\\t'.")] = None,
    list_separator: Annotated[str | None, _mark("What stands between the ids of a list.")] = None,
    quoting: Annotated[bool | None, typer.Option(help="Whether quotes enclose cells, or are ordinary text.")] = None,
    decimal: Annotated[Literal[".", ","] | None, typer.Option(help="The decimal mark.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of a text file that isn't UTF-8.")] = None,
) -> None:
    """Guess a job from a sample of a file, and print it."""
    from dinrec.inputs.guess.hints import Hints
    from dinrec.inputs.guess.job import guess_job

    hints = Hints(
        label=label,
        user=user,
        item=item,
        time=time,
        items=items,
        histories=dict(pair.partition("=")[::2] for pair in history or []),
        columns=columns.split(",") if columns else None,
        no_label=no_label,
        ignore=ignore or [],
        separator=separator,
        list_separator=list_separator,
        quoting=quoting,
        decimal=decimal,
        encoding=encoding,
    )
    print(guess_job(file, hints), end="")


@app.command()
def prepare(
    job_file: JobFile,
    processes: Annotated[
        int | None, typer.Option("--nproc", min=1, max=256, help="Workers on this machine; one per core if unset.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Encode a job's data ahead of training, and sum it up. This needs no GPU, and also runs under torchrun."""
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    from dinrec.launch.prepare import local_workers, prepare_and_show, prepare_as_rank
    from dinrec.trainer.job.loading import parse_overrides

    job = trainer.load_job(job_file, parse_overrides(settings or []))
    if "RANK" in os.environ:
        prepare_as_rank(job)
    prepare_and_show(job, local_workers(processes))


@app.command()
def train(
    job_file: JobFile,
    out: Annotated[
        str, typer.Option(metavar="RUN", help="The run folder, or its URL. The same command again resumes.")
    ],
    ranks: Ranks = 1,
    settings: Settings = None,
) -> None:
    """Train a job."""
    from dinrec.launch.prepare import local_workers
    from dinrec.trainer.job.loading import parse_overrides
    from dinrec.trainer.run.folder import Run, prepare_job

    job = trainer.load_job(job_file, parse_overrides(settings or []))
    job = Run(out).continuing(job)
    Run(out).check(job)
    if "RANK" not in os.environ:  # Under torchrun, the ranks prepare it together.
        prepare_job(job, Run(out), local_workers(None))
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
    _launch(partial(_call, "evaluate", run, data, show=_print_json), ranks)


@app.command()
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN|MODEL", help="A run folder, or an exported model.")],
    data: Annotated[str, typer.Argument(metavar="FILE", help="The rows to score.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet, .csv or .tsv file for the column `score`.")],
    keep: Annotated[list[str] | None, _column("A column to copy beside the scores.")] = None,
    ranks: Ranks = 1,
) -> None:
    """Score each row of a file, in order."""
    columns = list(dict.fromkeys(keep or []))
    if Path(run, "manifest.json").exists():
        from dinrec.serving import Scorer

        Scorer(run).predict(data, out, columns)
        return
    _check_inputs(run, data)
    _launch(partial(_call, "predict", run, data, out, columns), ranks)


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The folder to write.")],
    precision: Annotated[Literal["float32", "float16", "int8"], typer.Option(help="Of the tables.")] = "float32",
    with_histories: Annotated[
        bool, typer.Option("--with-histories", help="Include every user's events, so that a user's id is enough.")
    ] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Export a run whose training was cut short.")
    ] = False,
) -> None:
    """Write a run's best checkpoint as a model that scores without torch."""
    _check_inputs(run, None)
    _launch(partial(_call, "export", run, out, precision, with_histories=with_histories, unfinished=unfinished), 1)


@app.command()
def serve(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An exported model.")],
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
) -> None:
    """Rank candidates over HTTP."""
    from dinrec.serving import Scorer
    from dinrec.serving.server import serve

    serve(Scorer(model), host, port)


@app.command()
def explain(
    run: RunFolder,
    data: Annotated[str, typer.Argument(metavar="FILE", help="Rows like those for predict.")],
    row: Annotated[int, typer.Option(min=0, help="The row, counted from 0.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the attention weights of one row, and DPN's patterns."""
    from dinrec.launch.explain import show_explanation

    _check_inputs(run, data)
    _launch(partial(_call, "explain", run, data, row, show=_print_json if as_json else show_explanation), 1)


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Finished runs.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="report.html in the first run if unset.")] = None,
) -> None:
    """Write one self-contained HTML page about one run or several."""
    for run in runs:
        _check_inputs(run, None)
    _launch(partial(_report, runs, out or Path("" if "://" in runs[0] else runs[0], "report.html")), 1)


@app.command()
def plan(
    job_file: JobFile,
    shape: Annotated[str, typer.Option("-j", metavar="NODESxGPUS", help="The cluster, such as 4x8.")],
    gpu: Annotated[str, typer.Option(help="The GPU's name, or its GB of memory.")] = "h100",
    host_memory: Annotated[float, typer.Option(min=1, help="A node's GB of memory.")] = 1024,
    rows: Annotated[list[str] | None, typer.Option(metavar="FEATURE=N", help="Plan for this many ids.")] = None,
    settings: Settings = None,
) -> None:
    """Show the sharding, memory and traffic of a job on a cluster. This needs no GPU."""
    from dinrec.trainer.distributed.versions import check_versions
    from dinrec.trainer.job.loading import parse_overrides

    job, sizes = trainer.load_job(job_file, parse_overrides(settings or [])), parse_overrides(rows or [])
    if not all(isinstance(size, int | float) and 1 <= size < 2**31 for size in sizes.values()):
        raise UserError("--rows: expected FEATURE=N, such as item=1e9, with N below 2^31")
    check_versions()
    from dinrec.launch.plan import show_plan

    show_plan(job, shape, gpu, host_memory, {name: int(size) for name, size in sizes.items()})


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="Where the data and runs go; a new folder if unset.")] = None,
) -> None:
    """Train DIN and DPN on two ranks, on a generated click log."""
    from dinrec.launch.demo import MODELS, train_models, write_demo

    folder = (job_file := write_demo(out)).parent
    _launch(partial(train_models, job_file), 2)
    _launch(partial(_report, [folder / name for name in MODELS], folder / "report.html"), 1)


@app.command()
def doctor() -> None:
    """Check the installed versions, the devices and a real step on two ranks."""
    from dinrec.launch.doctor import examine

    raise typer.Exit(examine())


def main() -> None:
    show_log()
    atexit.register(gc.freeze)  # Collecting the libraries' objects at the end would take half a second.
    try:
        app(list(_one_setting_each(sys.argv[1:])))
    except ModuleNotFoundError as error:
        print(
            f'error: {error.name} is not installed. In a clone of dinrec, pip install ".[cpu]" or ".[serve]"',
            file=sys.stderr,
        )
        sys.exit(2)
    except UserError as error:
        message, code = describe(error)
        print(message, file=sys.stderr)
        sys.exit(code)


def _one_setting_each(words: Sequence[str]) -> Iterator[str]:
    """`--set A=1 B=2` as `--set A=1 --set B=2`, since a Typer option takes a fixed number of values."""
    continues, previous = False, ""
    for word in words:
        if continues := continues and bool(re.match(r"\w+\.[^=/]+=", word)):
            yield "--set"
        continues, previous = continues or previous == "--set", word
        yield word


def _check_inputs(run: str, data: str | None) -> None:
    from dinrec.inputs.reading.files import find
    from dinrec.trainer.run.folder import Run

    Run(run).job()
    find([data] if data else [])


def _launch(work: Callable[[], object], ranks: int) -> None:
    from dinrec.trainer.distributed.versions import check_versions

    check_versions()
    from dinrec.launch.local import spawn
    from dinrec.trainer.distributed.ranks import launcher_store

    if ranks == 1:
        run_rank(work, *launcher_store())
    if code := spawn(work, ranks):
        raise typer.Exit(code)


def _call(function: str, *arguments: object, show: Callable[[Any], None] | None = None, **options: object) -> None:
    """By name, so that the process that only starts the ranks never loads TorchRec."""
    result = getattr(trainer, function)(*arguments, **options)
    if show and os.environ.get("RANK", "0") == "0":
        show(result)


def _print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def _report(runs: Sequence[str | Path], out: Path) -> None:
    from dinrec.launch.report.page import write_report

    write_report(runs, out)
    print(f"The report is {out.resolve()}")
