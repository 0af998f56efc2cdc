"""An event's distance from the end of its history, without which DIN is blind to order."""

import torch
from torch import Tensor, nn

from dinrec.models.ops.fused import scale
from dinrec.models.ops.pairs import Pairs

_EXACT = 16
_PER_DOUBLING = 4
_DOUBLINGS = 12


class Recency(nn.Module):
    """Multiplies each event by a learnt vector for its distance, which starts at (distance + 1)^-0.5.

    The 16 newest events have a vector each, and older ones share four per doubling of the distance.
    The parameters therefore don't depend on a history's `max_length`.
    """

    bucket: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        steps = torch.arange(_PER_DOUBLING * _DOUBLINGS, dtype=torch.float64) / _PER_DOUBLING
        starts = torch.cat([torch.arange(_EXACT), (_EXACT * 2**steps).round().long()])
        self.scale = nn.Parameter((starts + 1.0).rsqrt().unsqueeze(1).repeat(1, width))
        distances = torch.arange(int(starts[-1]) + 1)
        self.register_buffer("bucket", torch.bucketize(distances, starts, right=True) - 1, persistent=False)

    def forward(self, events: Tensor, pairs: Pairs) -> Tensor:
        """[E, D] -> [E, D]"""
        bucket = self.bucket.index_select(0, pairs.distance().clamp(max=self.bucket.shape[0] - 1))
        return scale(events, self.scale, bucket, pairs.kernels)
