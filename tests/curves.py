"""Loss curves by each way through a step. Without a GPU, the captured way has its buffers and filler, but no graph."""

from typing import NamedTuple
from unittest.mock import patch

import torch

from dinrec.inputs.loader import Loader
from dinrec.inputs.prepare import prepare
from dinrec.trainer.distributed.ranks import joined
from dinrec.trainer.model.sharded import ShardedModel
from dinrec.trainer.training import capture
from dinrec.trainer.training.stages import stages_of
from dinrec.trainer.training.step import Stepper

AS_ON_A_GPU = {
    "eager": {},
    "captured": {"buffered": True},
    "compiled": {"buffered": True, "kernels": "checked", "why_not_compiled": None, "backend": "aot_eager"},
}


class Curve(NamedTuple):
    losses: torch.Tensor
    captures: int
    path: dict


@patch.object(capture, "_QUANTUM", 4)  # so that these small batches outgrow their buffers
def loss_curves(job, way, steps):
    """Of each stage."""
    settings = {"cuda_graph": way != "eager", "compile": way == "compiled", "strict": True, "bf16": False}
    job = job.model_copy(update={"train": job.train.model_copy(update=settings)})
    with joined() as ranks:
        data = prepare(job)
        model = ShardedModel(job, data.encoding, ranks.device)
        model.initialise_tables()
        for tables in model.tables.values() if way != "eager" else []:
            tables.exchange.deduplicates = False
        curves = []
        for stepper in map(Stepper, stages_of(model, Loader(data, job.train.batch_size, 0, ranks.share))):
            if ranks.device.type == "cpu":
                stepper.follow(stepper.plan._replace(**AS_ON_A_GPU[way]))
            losses = torch.stack(list(stepper.run(0, steps))).cpu()
            curves.append(Curve(losses, stepper.captured.captures, stepper.path()))
            stepper.close()
        return curves
