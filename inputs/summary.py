"""What `dinrec prepare` says of the data."""

import numpy as np
from rich.table import Table
from rich.text import Text

from dinrec.inputs.config import AGE
from dinrec.inputs.prepare import Prepared

_EVENTS = 5_000_000


def summarise(data: Prepared) -> list[Table]:
    """Counts are exact. Rates and lengths are of up to five million events, from all over each split."""
    splits = Table("split", "rows", "label rate", "history", "mean length", "longest", "empty")
    others = [name for name in data.splits if name != "train"]
    features = Table("feature", "distinct ids", "table rows", "collisions", *(f"unseen in {name}" for name in others))
    unseen = {}
    for name, split in data.splits.items():
        few = split.take(split.spread(1000))
        per_row = 1 + sum(history.lengths.mean() for history in few.histories.values())
        samples = split.take(split.spread(int(_EVENTS / per_row) + 1)).unshared()
        unseen[name] = data.encoding.unseen(samples)
        counts = [name, f"{len(split):,}", f"{np.average(samples.label, weights=samples.weight + 1e-30):.2%}"]
        for history, lists in samples.histories.items():
            n = lists.lengths
            splits.add_row(*counts, Text(history), f"{n.mean():.1f}", f"{n.max():,}", f"{(n == 0).mean():.1%}")
            counts = [""] * 3
    for name, vocabulary in data.encoding.vocabularies.items():
        distinct, shares = data.encoding.distinct[name], [unseen[split].get(name) for split in others]
        collisions = f"{1 - np.count_nonzero(vocabulary.counts) / max(distinct, 1):.2%}" if vocabulary.hashed else ""
        cells = ["" if share is None else f"{share[0] / max(share[1], 1):.2%}" for share in shares]
        if name != AGE:
            features.add_row(Text(name), f"{distinct:,}", f"{len(vocabulary):,}", collisions, *cells)
    return [splits, features]
