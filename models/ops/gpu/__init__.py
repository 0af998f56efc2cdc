"""Triton kernels, with the names and arguments of those in `cpu/`.

Each is a custom operator, so that it stays whole inside torch.compile and CUDA graphs. None uses
atomics: programs write partial sums, which are added afterwards, so results repeat bit for bit.
"""

from dinrec.models.ops.gpu.dice import add_affine, dice_backward, dice_forward, moments
from dinrec.models.ops.gpu.pool import pool_backward, pool_forward, scale_backward, scale_forward, top
from dinrec.models.ops.gpu.project import project_backward, project_forward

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
