"""A run's best checkpoint as a folder that scores without torch."""

import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import HISTORY_FOLDERS, Encoding
from dinrec.inputs.samples import Array
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.storage.checksums import files_in, seal
from dinrec.inputs.storage.drafts import scratch_in
from dinrec.serving.manifest import NAME, Manifest
from dinrec.serving.table import Precision, write_table
from dinrec.trainer.distributed.ranks import joined
from dinrec.trainer.job.config import Job
from dinrec.trainer.model.tower import new_tower
from dinrec.trainer.run.checkpoint.reading import Checkpoint
from dinrec.trainer.run.checkpoint.series import Checkpoints
from dinrec.trainer.run.checkpoint.writing import PIECE_BYTES
from dinrec.trainer.run.folder import Run
from dinrec.trainer.run.onnx import write_onnx
from dinrec.trainer.run.storage import copy_folder

_OWN_FILES = re.compile(
    r"(manifest|checksums)\.json|tower\.onnx|tables/([a-z0-9]+-)?\d+\.safetensors"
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
    tower = new_tower(job)
    checkpoint.load({"tower": tower.state_dict()})
    encoding = source.encoding()
    manifest = Manifest(
        model=job.model.name,
        step=progress.steps["train"],
        precision=precision,
        inputs=job.without_paths(),
        spec=tower.spec,
    )
    try:
        with scratch_in(target.parent) as scratch:
            draft = scratch / "new"
            (draft / "tables").mkdir(parents=True)
            _write_tables(checkpoint, encoding, manifest, draft)
            write_onnx(tower, draft / "tower.onnx")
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


def _write_encoding(encoding: Encoding, job: Job, with_histories: bool, folder: Path) -> None:
    copy_folder(encoding.folder, folder, without=() if with_histories else HISTORY_FOLDERS)
    for path in files_in(folder):  # whatever else lay in the run doesn't travel
        if not _OWN_FILES.fullmatch(str(path.relative_to(folder.parent))):
            path.unlink()
    source_of(job).featurizer(encoding).finish_export(folder, with_histories)


def _write_tables(checkpoint: Checkpoint, encoding: Encoding, manifest: Manifest, folder: Path) -> None:
    for tables in manifest.spec.table_sets:
        for number, feature in enumerate(tables.features):
            rows = len(encoding.vocabularies[feature])
            blocks = _blocks(checkpoint, f"{tables.key}.table{number}", rows, PIECE_BYTES // tables.dim)
            write_table(
                folder / manifest.spec.table_file(tables, feature), blocks, rows, tables.dim, manifest.precision
            )


def _blocks(checkpoint: Checkpoint, name: str, rows: int, block_rows: int) -> Iterator[Array]:
    for start in range(0, rows, block_rows):
        yield checkpoint.rows(name, start, min(start + block_rows, rows)).float().numpy()
