"""The libraries that people train DIN with today: padded histories and dense Adam, on one rank.

They are not among dinrec's requirements: `pip install --no-deps torch-rechub deepctr-torch`, and `pip install pandas`.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import cycle
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.shapes import CATEGORIES, DIM, USERS, Shape
from benchmarks.stock import batches_on_device
from dinrec.trainer.distributed.ranks import Ranks


def rechub(shape: Shape, ranks: Ranks) -> Iterator[object]:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIN

    fields = [("item", "items", shape.items), ("category", "categories", CATEGORIES)]
    model = DIN(
        features=[SparseFeature("user", USERS, DIM)],
        history_features=[SequenceFeature(many, rows, DIM, "concat", one) for one, many, rows in fields],
        target_features=[SparseFeature(one, rows, DIM) for one, _, rows in fields],
        mlp_params={"dims": [200, 80]},
        attention_mlp_params={"dims": [80, 40]},
    )
    return _steps(model, shape, ranks, lambda batch: batch)


def deepctr_din(rows: dict[str, int], fields: list[str], dim: int, longest: int, **options: object) -> nn.Module:
    """`rows` has each feature's table size, and `fields` the features that history events have too."""
    # Importing it would otherwise ask PyPI for a newer version.
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DIN

    columns = [SparseFeat(name, size, dim) for name, size in rows.items()] + [
        VarLenSparseFeat(
            SparseFeat(f"hist_{name}", rows[name], dim, embedding_name=name), longest, length_name="lengths"
        )
        for name in fields
    ]
    return DIN(columns, fields, dnn_hidden_units=(200, 80), att_hidden_size=(80, 40), **options)


def deepctr(shape: Shape, ranks: Ranks) -> Iterator[object]:
    rows = {"user": USERS, "item": shape.items, "category": CATEGORIES}
    model = deepctr_din(rows, ["item", "category"], DIM, shape.max_length, device=str(ranks.device))

    def as_matrix(batch: dict[str, Tensor]) -> Tensor:
        batch = batch | {"hist_item": batch["items"], "hist_category": batch["categories"]}
        return torch.column_stack([batch[name].float() for name in model.feature_index])

    return _steps(model, shape, ranks, as_matrix)


def _steps(model: nn.Module, shape: Shape, ranks: Ranks, arrange: Callable[..., object]) -> Iterator[object]:
    adam, batches = torch.optim.Adam(model.to(ranks.device).parameters(), fused=True), []
    for batch in batches_on_device(shape, ranks):
        mask = torch.arange(shape.max_length, device=ranks.device) < batch["lengths"].unsqueeze(1)
        padded = {name: mask.long().masked_scatter(mask, batch[name]) for name in ("items", "categories")}
        batches.append((arrange(batch | padded), batch["label"]))
    for inputs, label in cycle(batches):
        adam.zero_grad()
        F.binary_cross_entropy(model(inputs).flatten(), label).backward()
        yield adam.step()
