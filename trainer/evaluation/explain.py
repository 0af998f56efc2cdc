"""What a model attends to in one row."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

import torch

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.files import Data, files_of
from dinrec.inputs.samples import Samples
from dinrec.inputs.scores import probability
from dinrec.inputs.sources.source import RawIds
from dinrec.models.ops.dispatch import REFERENCE
from dinrec.trainer.evaluation.evaluate import opened
from dinrec.trainer.model.model import Model
from dinrec.trainer.model.upload import upload
from dinrec.trainer.run.folder import Run


def explain(run: str | PathLike[str], data: Data, row: int = 0) -> dict[str, Any]:
    """Row `row` of `data`, counted from 0: its score, each event's weight, and whatever else its encoder shows."""
    files = files_of(data)
    with opened(Run(run)) as evaluator:
        sample = row_of(evaluator.featurizer.rows(files), row)
        (raw,) = evaluator.featurizer.raw_ids(files, {row: sample})
        explanation = explain_sample(evaluator.model, sample, raw)
    if not explanation:
        raise UserError(f"the {evaluator.model.job.model.name} model has no attention to explain; try `din`")
    return {"row": row, **explanation}


def row_of(chunks: Iterable[Samples], row: int) -> Samples:
    first = 0
    for chunk in chunks:
        if 0 <= row - first < len(chunk):
            return chunk.between(row - first, row - first + 1)
        first += len(chunk)
    raise UserError(f"--row {row}: there are {first:,} rows, counted from 0")


@torch.no_grad()
def explain_sample(model: Model, sample: Samples, raw: RawIds) -> dict[str, Any] | None:
    """Positions count from the oldest event. None if no encoder gives weights."""
    tower = model.tower.eval()
    tower.use_kernels(REFERENCE)
    batch = upload(model.pack(sample, 1, shared=False), model.device)
    inputs = model.inputs(batch, model.send(batch.queries))
    score = float(probability(tower(inputs).logits.cpu().numpy())[0])
    result = {"score": score, "candidate": raw["candidate"], "histories": {}}
    for spec, history in zip(model.spec.histories, tower.histories(inputs), strict=True):
        encoder = tower.encoder(spec.index)
        if (weights := encoder(history).weights) is not None:
            weighed = enumerate(zip(raw["histories"][spec.name], weights.tolist(), strict=True))
            result["histories"][spec.name] = [{"position": i, "ids": ids, "weight": w} for i, (ids, w) in weighed]
        for key, entries in encoder.explain(history).items():
            result.setdefault(key, []).extend({"history": spec.name, **entry} for entry in entries)
    return result if result["histories"] else None
