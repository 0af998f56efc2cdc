"""The activation unit's first layer, which has other kernels with a candidate (`concat`) than without (`outer`)."""

from torch import Tensor

from dinrec.models.ops.gpu import concat, outer


def project_forward(
    events: Tensor, shift: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor, sample: Tensor
) -> Tensor:
    if candidate is None:
        return outer.forward(events, shift, matrices, offsets)
    return concat.forward(events, shift, matrices, candidate, sample)


def project_backward(
    gradient: Tensor, events: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor, sample: Tensor
) -> list[Tensor]:
    if candidate is None:
        return outer.backward(gradient, events, matrices, offsets)
    return concat.backward(gradient, events, matrices, candidate, offsets, sample)
