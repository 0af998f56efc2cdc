"""What a model attends to in one row."""

from os import PathLike
from typing import Any

import torch

from dinrec.inputs.candidates import encoded
from dinrec.inputs.errors import UserError
from dinrec.inputs.raw import raw_from_log, raw_from_row, row_of
from dinrec.inputs.reading.files import Data, sources
from dinrec.inputs.samples import Samples
from dinrec.inputs.scores import probability
from dinrec.models.din import DIN
from dinrec.models.dpn import DPN
from dinrec.models.ops.dispatch import using
from dinrec.trainer.feeding import upload
from dinrec.trainer.finished import opened
from dinrec.trainer.run import Run
from dinrec.trainer.scoring import Scorer


def explain(run: str | PathLike[str], data: Data, row: int = 0) -> dict[str, Any]:
    """Row `row` of `data`, counted from 0: its score, each event's weight, and for DPN the patterns."""
    job, files = Run(run).job(), sources(data)
    with opened(Run(run)) as scorer:
        sample = row_of(encoded(files, job, scorer.encoding, labelled=False), row)
        raw = raw_from_log([sample], job, scorer.encoding)[0] if job.events else raw_from_row(files, job, row)
        return {"row": row, **explain_sample(scorer, sample, raw)}


@torch.no_grad()
def explain_sample(scorer: Scorer, sample: Samples, raw: dict[str, Any]) -> dict[str, Any]:
    """`raw` has the sample's `candidate` and `histories` under their raw ids. Positions count from the oldest."""
    model, tower = scorer.model, scorer.model.tower.eval()
    if not isinstance(tower, DIN):
        raise UserError(f"the {model.job.model.name} model has no DIN attention to explain; train `din` or `dpn`")
    with using("body"):
        inputs = model.send(upload(model.pack(sample, 1), model.device))()
        result = {"score": float(probability(tower(inputs).cpu().numpy())[0]), "candidate": raw["candidate"]}
        result["histories"] = {}
        for (name, history), interest in zip(inputs.histories.items(), tower.interests, strict=True):
            attended = interest(history, inputs.real)
            weighed = zip(raw["histories"][name], attended.weights.tolist(), strict=True)
            result["histories"][name] = [{"position": i, "ids": ids, "weight": w} for i, (ids, w) in enumerate(weighed)]
            if isinstance(tower, DPN) and name == tower.history:
                found = tower.patterns(history, attended)
                result["patterns"] = [
                    {"history": name, "retrieved": _present(window), "kept": _present(kept), "weight": weight}
                    for window, kept, weight in zip(
                        found.windows[0], found.kept[0], found.weights.tolist(), strict=True
                    )
                    if window[-1] >= 0
                ]
    return result


def _present(positions: torch.Tensor) -> list[int]:
    return positions[positions >= 0].tolist()
