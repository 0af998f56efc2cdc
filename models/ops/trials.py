"""Each operation that has kernels, on fixed random inputs, so that a kernel can be compared with its reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from dinrec.models.ops.dice import dice_linear
from dinrec.models.ops.dispatch import KernelChoice, compute_dtype
from dinrec.models.ops.fused import scale
from dinrec.models.ops.pairs import Pairs
from dinrec.models.ops.segments import Packed

_LENGTHS = (0, 1, 2, 31, 32, 33, 0, 150, 7)
_OWNERS = (0, 1, 1, 2, 3, 4, 4, 4, 5, 6, 6, 7, 7, 8)
_FILLER = 6
_CANDIDATES, _EVENTS, _ROWS = len(_OWNERS), sum(_LENGTHS) + 5, 333


def random_leaves(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    """The same each time, and drawn without disturbing the caller's generator."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def with_gradients(output: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    (upstream,) = random_leaves(output.device, tuple(output.shape))
    return [output, *torch.autograd.grad(output, leaves, upstream.detach().to(output.dtype))]


def _pairs(kernels: KernelChoice, events: Tensor) -> Pairs:
    """Shared, single and empty histories, with filler after them and a candidate that is filler."""
    device, count = events.device, sum(_LENGTHS[owner] for owner in _OWNERS)
    position = torch.arange(count + 3, device=device)
    offsets = torch.tensor([0, *_LENGTHS], device=device).cumsum(0)
    layout = Packed(offsets, torch.tensor(_OWNERS, device=device), position < count)
    return layout.pairs(events, torch.arange(_CANDIDATES, device=device) != _FILLER, kernels)


def _scale(kernels: KernelChoice, device: torch.device, choices: int, width: int) -> list[Tensor]:
    events, scales = leaves = random_leaves(device, (_ROWS, width), (choices, width))
    choice = torch.arange(_ROWS, device=device) ** 2 % choices
    return with_gradients(scale(events, scales, choice, kernels), leaves)


def _concat(kernels: KernelChoice, device: torch.device, width: int, hidden: int) -> list[Tensor]:
    shapes = (_EVENTS, width), (_CANDIDATES, hidden), (2, width, hidden), (_CANDIDATES, width)
    leaves = random_leaves(device, *shapes)
    pairs = _pairs(kernels, leaves[0])
    return with_gradients(pairs.project_product(*leaves).to(compute_dtype(leaves[0]))[pairs.real], leaves)


def _outer(kernels: KernelChoice, device: torch.device, width: int, hidden: int) -> list[Tensor]:
    leaves = random_leaves(device, (_EVENTS, width), (_CANDIDATES, hidden), (_CANDIDATES, width, hidden))
    pairs = _pairs(kernels, leaves[0])
    return with_gradients(pairs.project(*leaves).to(compute_dtype(leaves[0]))[pairs.real], leaves)


def _pool(kernels: KernelChoice, device: torch.device, width: int) -> list[Tensor]:
    (events,) = random_leaves(device, (_EVENTS, width))
    pairs = _pairs(kernels, events)
    (weights,) = random_leaves(device, tuple(pairs.real.shape))
    real = torch.arange(_CANDIDATES, device=device) != _FILLER
    return with_gradients(torch.cat(pairs.pool_and_sum(events, weights), 1)[real], [events, weights])


def _top(kernels: KernelChoice, device: torch.device, count: int) -> list[Tensor]:
    pairs = _pairs(kernels, torch.empty(_EVENTS, device=device))
    (scores,) = random_leaves(device, tuple(pairs.real.shape))
    return [pairs.top((3 * scores.detach()).round(), count)]


def _dice(kernels: KernelChoice, device: torch.device, outputs: int, width: int) -> list[Tensor]:
    s, alpha, weight, bias = leaves = random_leaves(device, (_ROWS, width), (width,), (outputs, width), (outputs,))
    real = torch.arange(_ROWS, device=device) % 7 != 3
    output, used = dice_linear((s + 1).to(compute_dtype(s)), real, alpha, weight, bias, kernels)
    return [*with_gradients(output * real.unsqueeze(1), leaves), *used]


TRIALS: dict[str, Callable[..., list[Tensor]]] = {
    "scale": _scale,
    "concat": _concat,
    "outer": _outer,
    "pool": _pool,
    "top": _top,
    "dice": _dice,
}
"""Each takes a choice of kernels, a device and the operation's widths, and returns its outputs and gradients."""


def compare(operation: str, device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> None:
    """Raise an error unless the Triton kernel is about as exact as the reference."""

    def run(kernels: KernelChoice, dtype: torch.dtype) -> list[Tensor]:
        autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        with torch.inference_mode(False), torch.enable_grad(), autocast:
            return [result.detach().double() for result in TRIALS[operation](kernels, device, *widths)]

    reference, triton = KernelChoice("reference"), KernelChoice("gpu")
    for exact, of_reference, of_kernel in zip(
        run(reference, torch.float32), run(reference, dtype), run(triton, dtype), strict=True
    ):
        error = (of_kernel - exact).norm()
        allowed = 3 * (of_reference - exact).norm() + 1e-4 * exact.norm()
        if not error <= allowed:
            raise ArithmeticError(f"its error is {error:.3g}, where {allowed:.3g} is allowed")
