"""Numba kernels, with the names and arguments of those in `gpu/`. They are compiled once and cached on disk.

A CPU runs these layers at the speed of its memory, so each kernel finishes a few rows while they are in cache.
"""

from dinrec.models.ops.cpu.dice import add_affine, dice_backward, dice_forward, moments
from dinrec.models.ops.cpu.pool import pool_backward, pool_forward, scale_backward, scale_forward, top
from dinrec.models.ops.cpu.project import project_backward, project_forward

__all__ = [
    "add_affine",
    "dice_backward",
    "dice_forward",
    "moments",
    "pool_backward",
    "pool_forward",
    "project_backward",
    "project_forward",
    "scale_backward",
    "scale_forward",
    "top",
]
