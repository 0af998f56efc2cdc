"""Joining jagged ids."""

import numpy as np

from dinrec.inputs.samples import Lists, offsets_of


def joined(first: Lists, second: Lists) -> Lists:
    """The lists of `first`, and then those of `second`."""
    values = {name: np.concatenate([ids, second.values[name]]) for name, ids in first.values.items()}
    return Lists(offsets_of(np.concatenate([first.lengths, second.lengths])), values)
