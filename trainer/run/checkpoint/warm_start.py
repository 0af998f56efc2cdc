"""Starting from another run's weights and optimizer state, on data with other ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dinrec.inputs.fields.vocabulary import Vocabulary
from dinrec.trainer.run.checkpoint.reading import Checkpoint
from dinrec.trainer.run.checkpoint.tensors import local_parts

_ROWS = 1 << 19


def warm_start(
    source: Checkpoint, state: Mapping[str, Any], vocabularies: Mapping[str, tuple[Vocabulary, Vocabulary]]
) -> None:
    """Rows of known ids take over what `source` has for them, and those of new ids stay as they are.

    `vocabularies` maps the start of a sharded tensor's name to its old and new vocabulary. Both are in order
    of key, so a stretch of new rows comes from one stretch of old rows.
    """
    for name, _, corner, tensor, replicated in local_parts(state):
        if replicated:
            source.load({name: tensor})
            continue
        old, new = next(pair for start, pair in vocabularies.items() if f"{name}.".startswith(f"{start}."))
        for first in range(0, len(tensor), _ROWS):
            block = tensor[first : first + _ROWS]
            known, rows = new.rows_in(old, np.arange(len(block)) + corner[0] + first)
            if len(rows):
                values = source.rows(name, int(rows[0]), int(rows[-1]) + 1)[torch.from_numpy(rows - rows[0])]
                values = values if block.dim() == 1 else values.narrow(1, corner[1], block.shape[1])
                block[torch.from_numpy(known).to(block.device)] = values.to(block)
