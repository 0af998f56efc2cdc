"""DeepCTR-Torch's DIN on a job's own encoded rows, with the best settings known for the peers."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import deepctr_din
from dinrec.inputs.samples import Samples
from dinrec.inputs.system.memory import reuse_freed_memory
from dinrec.trainer import Job
from dinrec.trainer.evaluation.metrics import measure
from dinrec.trainer.run.folder import prepare_job

DIM, BATCH, EPOCHS, PATIENCE, L2 = 16, 1024, 10, 2, 0.005


def train_deepctr(job: Job, seed: int) -> dict[str, Any]:
    """Adam at 1e-3, with L2 on the whole tables. Returns the metrics at the best epoch, as `train` does."""
    data, ((name, history),) = prepare_job(job), job.histories.items()
    sizes = {field: len(vocabulary.counts) for field, vocabulary in data.encoding.vocabularies.items()}
    model = deepctr_din(sizes, list(sizes), DIM, history.max_length, seed=seed)
    tables = list(model.embedding_dict.parameters())
    others = [p for p in model.parameters() if not any(p is table for table in tables)]
    adam = torch.optim.Adam([{"params": tables, "weight_decay": L2}, {"params": others}], 1e-3, fused=True)
    reuse_freed_memory()

    def scores(samples: Samples) -> Tensor:
        lists = samples.histories[name]
        columns, filled = (
            samples.ids | {"lengths": lists.lengths},
            np.arange(history.max_length) < lists.lengths[:, None],
        )
        for field, ids in lists.values.items():
            columns[f"hist_{field}"] = np.zeros(filled.shape)
            columns[f"hist_{field}"][filled] = ids
        return model(torch.tensor(np.column_stack([columns[key] for key in model.feature_index])).float()).flatten()

    @torch.no_grad()
    def measured(split: str) -> dict[str, Any]:
        model.eval()
        chunks = [chunk.unshared() for chunk in data.splits[split].in_order(rows=BATCH)]
        parts = [(scores(chunk).logit(1e-7).numpy(), chunk.label, chunk.weight, chunk.group) for chunk in chunks]
        return measure(*map(np.concatenate, zip(*parts, strict=True)))

    random, split, epochs = np.random.default_rng(seed), data.splits["train"], []
    for epoch in range(EPOCHS):
        model.train()
        for rows in np.array_split(random.permutation(len(split)), len(split) // BATCH):
            samples = split.take(rows).unshared()
            adam.zero_grad()
            F.binary_cross_entropy(scores(samples), torch.tensor(samples.label).float()).backward()
            adam.step()
        epochs.append({name: measured(name) for name in ("valid", "test")})
        best = max(epochs, key=lambda metrics: metrics["valid"]["auc"])
        if epoch - epochs.index(best) >= PATIENCE:
            break
    return best
