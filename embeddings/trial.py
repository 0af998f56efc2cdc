"""The first use of the direct kernels: two steps on small tables, beside FBGEMM's."""

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dinrec.embeddings.config import EmbeddingsConfig
from dinrec.embeddings.plan import Table
from dinrec.embeddings.tables import Tables

_ROWS = 50


def try_direct(dim: int, optimizer: str, device: torch.device) -> None:
    """Raises an error if the kernels can't run on this device, or if they train other weights than FBGEMM does."""
    config = EmbeddingsConfig.model_validate({"optimizer": optimizer, "init": 0.3})
    expected = _trained(dim, config, device, direct=False)
    error = float((_trained(dim, config, device, direct=True) - expected).norm() / expected.norm())
    if not error < 1e-4:
        raise ArithmeticError(f"the weights differ from FBGEMM's by {error:.3g}")


@torch.inference_mode(False)
@torch.enable_grad()
def _trained(dim: int, config: EmbeddingsConfig, device: torch.device, *, direct: bool) -> Tensor:
    table, random = Table(np.arange(_ROWS)), np.random.default_rng(0)
    tables = Tables({"item": table, "category": table}, dim, config, device, direct=direct)
    tables.initialise([0])
    tables.regularise(0.3)
    for step in range(2):
        items, categories = random.integers(_ROWS, size=(2, 70), dtype=np.int32)
        groups = [{"item": items[:7]}, {"item": items[7:], "category": categories[7:]}]
        request = tables.lookup.request(groups, {}, 7)
        request = tree_map_only(np.ndarray, lambda array: torch.from_numpy(array).to(device), request)
        tables.schedule(step, 1 / (step + 1))
        found = tables.lookup.send(request)()
        torch.cat([vectors.flatten() for vectors in found.groups]).exp().sum().backward()
    return torch.cat([weights.local_shards()[0].tensor.detach() for weights in tables.weights().values()])
