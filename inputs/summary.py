"""What `dinrec prepare` says of the data."""

import numpy as np
from rich.table import Column, Table

from dinrec.inputs.config import AGE
from dinrec.inputs.prepare import Prepared
from dinrec.inputs.system.terminal import plain

_ROWS = 100_000


def summarise(data: Prepared) -> list[Table]:
    """Counts are exact. Rates and lengths are of some hundred thousand rows, from all over each split.

    The unseen share of an id feature is that of the candidates, which histories would drown.
    """
    splits = Table("split", "rows", "label rate", "history", "mean length", "longest", "empty")
    others = [name for name in data.splits if name != "train"]
    features = Table(
        Column("feature", no_wrap=True),
        "distinct ids",
        "table rows",
        "collisions",
        *(f"unseen in {name}" for name in others),
    )
    unseen = {name: {feature: np.zeros(2) for feature in data.encoding.open_features} for name in data.splits}
    for name, split in data.splits.items():
        for samples in split.sampled(_ROWS):
            own = {feature: (n, len(samples)) for feature, n in data.encoding.unseen_candidates(samples).items()}
            for feature, found in (data.encoding.unseen(samples) | own).items():
                unseen[name][feature] += found
        rows = split.spread(_ROWS)
        counts = [name, f"{len(split):,}", f"{np.average(split.labels(rows), weights=split.weights(rows) + 1e-30):.2%}"]
        for history in samples.histories:
            n = split.spans(history, rows)[1]
            splits.add_row(*counts, plain(history), f"{n.mean():.1f}", f"{n.max():,}", f"{(n == 0).mean():.1%}")
            counts = [""] * 3
    for name, vocabulary in data.encoding.vocabularies.items():
        distinct, shares = data.encoding.distinct[name], [unseen[split].get(name) for split in others]
        collisions = f"{1 - np.count_nonzero(vocabulary.counts) / max(distinct, 1):.2%}" if vocabulary.hashed else ""
        cells = ["" if share is None else f"{share[0] / max(share[1], 1):.2%}" for share in shares]
        if name != AGE:
            features.add_row(plain(name), f"{distinct:,}", f"{len(vocabulary):,}", collisions, *cells)
    return [splits, features]
