"""The version of a run folder, and how to find today's tensors in checkpoints of earlier ones."""

import re
from collections.abc import Container

FORMAT = 3

_RENAMED_IN_3 = [
    # DPN's layers lay at the top of the tower, and its pre-training named them from the refinement network down.
    (r"^(optimizers\.pretrain\.\w+)\.encoders\.\d+\.patterns\.refiner\.", r"\1."),
    (r"^optimizers\.pretrain\.refiner_tables\.", "optimizers.pretrain.tables."),
    (r"\.encoders\.\d+\.patterns\.", "."),
    # DIN's layers, and the head.
    (r"\.encoders\.(\d+)\.", r".interests.\1."),
    (r"\.head\.mlp\.", ".head."),
    # A tower of the user's own had a list with a layer for each history, or single layers.
    (r"\.encoders\.(\d+)\.(\w+)", r".\2.\1"),
    (r"\.(encoders\.\d+|head)\.", "."),
]
"""From a part of today's name to what stood there in formats 1 and 2."""


def stored_name(name: str, format: int, stored: Container[str]) -> str:
    """The name under which a checkpoint of this format, with the `stored` tensors, has today's tensor `name`."""
    if format >= 3 or name in stored:
        return name
    earlier_names = (re.sub(now, before, name, count=1) for now, before in _RENAMED_IN_3)
    return next((earlier for earlier in earlier_names if earlier in stored), name)
