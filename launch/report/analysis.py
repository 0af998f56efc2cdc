"""Scoring a run's held-out rows again, to see where it does well."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.files import files_of
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.scores import probability
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.storage.cache import fingerprint
from dinrec.trainer.evaluation.evaluate import held_out_rows, opened
from dinrec.trainer.evaluation.evaluator import Evaluator
from dinrec.trainer.evaluation.explain import explain_sample, row_of
from dinrec.trainer.evaluation.metrics import measure
from dinrec.trainer.job.config import Job
from dinrec.trainer.run.folder import Run

ROWS = 200_000
_EXAMPLES = 3
_FEWEST = 30


@dataclass
class Analysis:
    name: str
    job: Job
    metrics: dict[str, Any]
    calibration: list[tuple[float, float]] = field(default_factory=list)
    """The mean score and the mean label in each tenth of the rows, by score."""
    by_length: dict[int, float] = field(default_factory=dict)
    """AUC from each power of two up to the next, and at 0."""
    by_frequency: dict[int, float] = field(default_factory=dict)
    examples: list[dict[str, Any]] = field(default_factory=list)
    rows: str | None = None
    """Stands for the rows that its metrics are of. None if they are gone or have changed."""
    problem: str | None = None
    """Why the rows could not be scored."""


def analyse(name: str, run: Run) -> Analysis:
    analysis = Analysis(name, run.job(), run.metrics())
    try:
        with opened(run) as evaluator:
            _score(analysis, evaluator, run)
    except UserError as error:
        analysis.problem = str(error)
    return analysis


def _score(analysis: Analysis, evaluator: Evaluator, run: Run) -> None:
    job, chunks, columns = analysis.job, list[Samples](), []
    history = evaluator.model.spec.histories[0]
    item, files = history.fields[0], files_of(source_of(job).held_out_paths() or [])
    for chunk in held_out_rows(run, evaluator):
        chunks.append(chunk := chunk.take(np.arange(min(len(chunk), ROWS - sum(map(len, chunks))))))
        frequency = evaluator.encoding.vocabularies[item].counts[chunk.ids[item]]
        frequency = frequency * (chunk.ids[item] > 0) if item in evaluator.encoding.open_features else frequency
        columns.append(
            (
                evaluator.logits(chunk),
                chunk.label,
                chunk.weight,
                chunk.history_lengths(history.name),
                frequency,
            )
        )
        if sum(map(len, chunks)) == ROWS:
            break
    logit, label, weight, length, frequency = map(np.concatenate, zip(*columns, strict=True))
    reported = analysis.metrics["test"] or analysis.metrics["valid"]
    if reported and _are_of(reported, logit, label, weight):
        arrays = evaluator.featurizer.candidate_keys(item, files, chunks), label, weight
        analysis.rows = fingerprint([reported["rows"], *(xxhash.xxh3_64_hexdigest(a.tobytes()) for a in arrays)])
    tenths = [rows for rows in np.array_split(np.argsort(logit), 10) if weight[rows].any()]
    analysis.calibration = [
        (
            float(np.average(probability(logit[rows]), weights=weight[rows])),
            float(np.average(label[rows], weights=weight[rows])),
        )
        for rows in tenths
    ]
    analysis.by_length, analysis.by_frequency = (_auc_by(sizes, logit, label, weight) for sizes in (length, frequency))
    # The first clicks with a history that is long enough to be of interest, and short enough to take in.
    rows = np.argsort(~((label == 1) & (length >= 5) & (length <= 25)), kind="stable")[:_EXAMPLES].tolist()
    samples = {row: row_of(chunks, row) for row in rows}
    for (row, sample), raw in zip(samples.items(), evaluator.featurizer.raw_ids(files, samples), strict=True):
        if explanation := explain_sample(evaluator.model, sample, raw):
            analysis.examples.append(explanation | {"row": row})


def _are_of(reported: dict[str, Any], logit: Array, label: Array, weight: Array) -> bool:
    """Whether these are still the rows that training measured. Of more than `ROWS`, there is no telling."""
    if len(label) == ROWS:
        return True
    again = measure(logit, label, weight, None)
    return bool(again["rows"] == reported["rows"] and abs(again["logloss"] - reported["logloss"]) < 1e-4)


def _auc_by(sizes: Array, logit: Array, label: Array, weight: Array) -> dict[int, float]:
    found = {}
    for low, high in pairwise([0, *(2**power for power in range(40))]):
        rows = (sizes >= low) & (sizes < high) & (weight > 0)
        if rows.sum() >= _FEWEST and (auc := measure(logit[rows], label[rows], weight[rows], None)["auc"]) is not None:
            found[low] = auc
    return found
