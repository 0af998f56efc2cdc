"""A run's best checkpoint as a folder that scores without torch."""

import logging
import tempfile
import warnings
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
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


def export(run: str | PathLike[str], out: str | PathLike[str], precision: Precision = "float32") -> None:
    """`precision` is that of the tables. An earlier export at `out` is replaced once the new one is whole."""
    source, target = Run(run), Path(out).resolve()
    job = source.job()
    if target.exists() and not (target.is_dir() and {path.name for path in target.iterdir()} in (set(), _PARTS)):
        raise UserError(f"{out} holds other files; choose another --out")
    with joined() as ranks:
        checkpoint, progress = Checkpoints(source.checkpoints, ranks).best()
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
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
            (draft := Path(scratch, "new")).joinpath("tables").mkdir(parents=True)
            _write_tables(checkpoint, job, manifest, draft)
            _write_tower(checkpoint, job, manifest, draft / "tower.onnx")
            copy_folder(source.folder / "encoding", draft / "encoding")
            (draft / NAME).write_text(manifest.model_dump_json(indent=2), "utf-8")
            if target.exists():
                target.rename(Path(scratch, "old"))
            draft.rename(target)
    except OSError as error:
        raise UserError(f"{out}: can't be written: {error.strerror or error}") from error


_PARTS = {NAME, "tables", "tower.onnx", "encoding"}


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
