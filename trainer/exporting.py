"""A run's best checkpoint as a folder that scores without torch."""

import logging
import re
import warnings
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from dinrec.inputs.checksums import files_in, seal
from dinrec.inputs.config import Schema
from dinrec.inputs.drafts import scratch_in
from dinrec.inputs.errors import UserError
from dinrec.inputs.events.histories import HISTORY_FOLDERS, LogFacts
from dinrec.models.inputs import History, Inputs
from dinrec.models.ops.dispatch import using
from dinrec.models.ops.grid import Grid
from dinrec.serving.manifest import NAME, Manifest, Precision, table_file
from dinrec.serving.table import write_table
from dinrec.trainer.checkpoint.reading import Checkpoint
from dinrec.trainer.checkpoint.series import Checkpoints
from dinrec.trainer.checkpoint.writing import PIECE_BYTES
from dinrec.trainer.job import Job
from dinrec.trainer.ranks import joined
from dinrec.trainer.run import Run
from dinrec.trainer.storage import copy_folder
from dinrec.trainer.tower import new_tower, widths_of

_OWN_FILES = re.compile(
    r"(manifest|checksums)\.json|tower\.onnx|tables/(refiner-)?\d+\.safetensors"
    r"|encoding/(\d+\.(keys|counts)|(encoding|log)\.json|(catalogue|log|log-rests)/(\d+\.bin|arrays\.json))"
)


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    precision: Precision = "float32",
    *,
    with_histories: bool = False,
    unfinished: bool = False,
) -> None:
    """`precision` is that of the tables. An earlier export at `out` is replaced once the new one is whole.

    A model of an event log holds its users' events only `with_histories`. A run whose training was cut short is
    exported only if `unfinished`.
    """
    source, target = Run(run), Path(out).resolve()
    job = source.job()
    if target.exists() and not _may_replace(target):
        raise UserError(f"{out} holds other files; choose another --out")
    with joined() as ranks:
        checkpoints = Checkpoints(source.checkpoints, ranks)
        newest = checkpoints.newest()
        if not (unfinished or source.finished_after(steps := newest[1].steps)):
            raise UserError(
                f"{source.folder} has not finished training: its last checkpoint is of step {steps['train']}. "
                "The same `dinrec train` command finishes it. To export it as it is, add --unfinished "
                "(in Python, unfinished=True)."
            )
        checkpoint, progress = checkpoints.best(newest)
    encoding = source.encoding().folder
    manifest = Manifest(
        model=job.model.name,
        step=progress.steps["train"],
        precision=precision,
        inputs=_without_paths(job),
        shortest=job.model.dpn.patterns if job.model.name == "dpn" else 1,
        refined=job.pattern_history if job.model.refines else None,
        refiner_fields=job.refiner_fields if job.model.refines else [],
    )
    try:
        with scratch_in(target.parent) as scratch:
            (draft := scratch / "new").joinpath("tables").mkdir(parents=True)
            _write_tables(checkpoint, job, manifest, draft)
            _write_tower(checkpoint, job, manifest, draft / "tower.onnx")
            _write_encoding(encoding, job, with_histories, draft / "encoding")
            (draft / NAME).write_text(manifest.model_dump_json(indent=2), "utf-8")
            seal(draft)
            if target.exists():
                target.rename(scratch / "old")
            draft.rename(target)
    except OSError as error:
        raise UserError(f"{out}: can't be written: {error.strerror or error}") from error


def _may_replace(target: Path) -> bool:
    """An empty folder, or an export that nothing was added to."""
    if not target.is_dir():
        return False
    if not any(target.iterdir()):
        return True
    names = [str(path.relative_to(target)) for path in files_in(target)]
    return "encoding/encoding.json" in names and all(map(_OWN_FILES.fullmatch, names))


def _write_encoding(source: Path, job: Job, with_histories: bool, folder: Path) -> None:
    copy_folder(source, folder, without=() if with_histories else HISTORY_FOLDERS)
    for path in files_in(folder):  # whatever else lay in the run doesn't travel
        if not _OWN_FILES.fullmatch(str(path.relative_to(folder.parent))):
            path.unlink()
    if job.events:
        facts = LogFacts.of(source, timed=bool(job.events.time))
        facts.model_copy(update={"has_events": with_histories}).save(folder)


def _without_paths(job: Job) -> Schema:
    """An export travels, and paths and URLs tell of the place that it came from."""
    settings = job.model_dump(include=set(Schema.model_fields), exclude_none=True)
    source = settings["data" if job.data else "events"]
    for key in ("valid", "test", "items", "cache"):
        source.pop(key, None)
    source["train" if job.data else "path"] = ["training data"]
    return Schema.model_validate(settings)


def _write_tables(checkpoint: Checkpoint, job: Job, manifest: Manifest, folder: Path) -> None:
    for kind, features in (("tables", job.named("id", "bag")), ("refiner_tables", manifest.refiner_fields)):
        for number, feature in enumerate(features):
            rows, dim = checkpoint.tensors[name := f"{kind}.table{number}"].size
            step = PIECE_BYTES // dim
            blocks = (checkpoint.rows(name, at, min(at + step, rows)).float().numpy() for at in range(0, rows, step))
            write_table(
                table_file(folder, job, feature, refiner=kind != "tables"), blocks, rows, dim, manifest.precision
            )


class _OnGrids(nn.Module):
    """The tower, with the flat inputs that ONNX takes."""

    def __init__(self, tower: nn.Module, histories: list[str], refined: str | None) -> None:
        super().__init__()
        self.tower, self._histories, self._refined = tower, histories, refined

    def forward(self, given: dict[str, Tensor]) -> Tensor:
        features = given["features"]
        histories = {
            name: History(
                given[f"events_{i}"].flatten(0, 1),
                Grid(given[f"present_{i}"], features.shape[0]),
                given[f"candidate_{i}"],
                given["refiner_events"].flatten(0, 1) if name == self._refined else None,
            )
            for i, name in enumerate(self._histories)
        }
        return self.tower(Inputs(features, histories, torch.ones(features.shape[0], dtype=torch.bool)))


def _write_tower(checkpoint: Checkpoint, job: Job, manifest: Manifest, path: Path) -> None:
    tower, widths = new_tower(job), widths_of(job)
    checkpoint.load({"tower": tower.state_dict()})
    example, any_size = {"features": torch.zeros(21, widths.features)}, torch.export.Dim.AUTO
    for i, (name, width) in enumerate(widths.histories.items()):
        slots = manifest.shortest + 100 + i  # unlike any other size, so that none is taken for equal
        example |= {f"events_{i}": torch.zeros(3, slots, width), f"candidate_{i}": torch.zeros(21, width)}
        example[f"present_{i}"] = torch.ones(3, slots, dtype=torch.bool)
        if name == manifest.refined:
            example["refiner_events"] = torch.zeros(3, slots, widths.refiner)
    shapes = {name: dict.fromkeys(range(1 + (len(tensor) == 3)), any_size) for name, tensor in example.items()}
    for noisy in ("torch.onnx", "onnxscript"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with using("body"), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = _OnGrids(tower, list(widths.histories), manifest.refined).eval()
        program = torch.onnx.export(
            module,
            kwargs={"given": example},
            input_names=list(example),
            output_names=["logit"],
            dynamic_shapes={"given": shapes},
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=False)
