"""Dice, the activation unit and MBA inside a plain TorchRec model, through public names only.

torchrun --standalone --nproc-per-node 2 examples/own_model.py
"""

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel

from dinrec.embeddings import attach_mba
from dinrec.models import ActivationUnit, Dice, Segments, share_statistics

ITEMS, DIM, BATCH, EVENTS, STEPS = 20, 16, 128, 3, 200


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        table = torchrec.EmbeddingConfig(ITEMS, DIM, "item", feature_names=["candidate", "history"])
        self.tables = torchrec.EmbeddingCollection([table], device=torch.device("meta"))
        self.attention = ActivationUnit(DIM)
        self.head = nn.Sequential(nn.Linear(DIM, 32), Dice(32), nn.Linear(32, 1))

    def forward(self, ids: torchrec.KeyedJaggedTensor) -> Tensor:
        found = self.tables(ids)
        candidate, events = found["candidate"].values(), found["history"].values()
        segments = Segments.of(found["history"].offsets().long(), len(events))
        interest = segments.sum(self.attention(events, candidate, segments).unsqueeze(1) * events)
        return self.head(interest * candidate).squeeze(1)


def batch() -> tuple[torchrec.KeyedJaggedTensor, Tensor]:
    """A candidate is clicked on if it is in the history."""
    candidate, history = torch.randint(ITEMS, (BATCH, 1)), torch.randint(ITEMS, (BATCH, EVENTS))
    lengths = torch.tensor([1, EVENTS]).repeat_interleave(BATCH)
    ids = torchrec.KeyedJaggedTensor(
        ["candidate", "history"], torch.cat([candidate.flatten(), history.flatten()]), lengths=lengths
    )
    return ids, (candidate == history).any(1).float()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = Model()
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, model.tables.parameters(), {"lr": 0.1})
    share_statistics(model, dist.group.WORLD)
    model = DistributedModelParallel(model)
    # n_j, the number of training samples that contain each row.
    samples = STEPS * BATCH * dist.get_world_size()
    attach_mba(model, {"item": [samples * (1 + EVENTS) / ITEMS] * ITEMS}, strength=0.1)
    adam = torch.optim.Adam([*model.module.attention.parameters(), *model.module.head.parameters()], 0.01)
    for _ in range(STEPS):
        ids, label = batch()
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids), label)
        adam.zero_grad()
        loss.backward()
        adam.step()
    if dist.get_rank() == 0:
        print(f"final loss {loss.item():.4f}")
    dist.destroy_process_group()
