"""Samples as named flat arrays, the form in which they are stored."""

from collections.abc import Mapping

import numpy as np

from dinrec.inputs.samples import Array, Lists, Samples
from dinrec.inputs.storage.arrays import Name, under

OWNER = ("owner",)
_PER_SAMPLE = ("numbers", "label", "weight", "group")


def flatten(samples: Samples) -> dict[Name, Array]:
    """The names and their order enter a store's digest, which runs know their data by."""
    arrays: dict[Name, Array] = {(field,): getattr(samples, field).ravel() for field in _PER_SAMPLE}
    for kind, named in (("ids", samples.ids), ("pointers", samples.pointers)):
        arrays |= {(kind, name): array for name, array in named.items()}
    for kind, named_lists in (("bags", samples.bags), ("histories", samples.histories)):
        for name, lists in named_lists.items():
            arrays["offsets", kind, name] = lists.offsets
            arrays |= {(kind, name, feature): ids for feature, ids in lists.values.items()}
    return arrays | {OWNER: samples.owner} if samples.histories else arrays


def is_offsets(name: Name) -> bool:
    return name[0] == "offsets"


def unflatten(arrays: Mapping[Name, Array]) -> Samples:
    """With views of the arrays."""

    def lists(kind: str) -> dict[str, Lists]:
        all_offsets = under(arrays, "offsets", kind)
        return {name: Lists(offsets, under(arrays, kind, name)) for name, offsets in all_offsets.items()}

    numbers, label, weight, group = (arrays[field,] for field in _PER_SAMPLE)
    return Samples(
        ids=under(arrays, "ids"),
        bags=lists("bags"),
        numbers=numbers.reshape(len(label), len(numbers) // max(len(label), 1)),
        histories=lists("histories"),
        owner=arrays[OWNER] if OWNER in arrays else np.broadcast_to(0, len(label)),
        label=label,
        weight=weight,
        group=group,
        pointers=under(arrays, "pointers"),
    )
