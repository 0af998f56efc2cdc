"""Whether an operation runs as a hand-written kernel or as its PyTorch reference."""

import logging
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

log = logging.getLogger("dinrec")

WIDEST = 128
"""Wider layers would not fit the registers of a Triton program."""

Mode = Literal["reference", "cpu", "gpu", "checked", "automatic"]
"""PyTorch; Numba; Triton; each Triton kernel that passes its trial; and whichever suits the tensors."""

Attempt = Callable[[str, Callable[[], object]], bool]
"""Runs a named check, which raises an error if it fails, and returns whether the kernel may be used."""


def _attempt_alone(name: str, check: Callable[[], object]) -> bool:
    try:
        check()
    except Exception as error:  # a missing compiler, too little shared memory or a wrong result alike
        log.warning("The Triton kernel %s failed its trial, so PyTorch takes over: %s", name, error)
        return False
    return True


class KernelChoice:
    """It is set on the modules that have kernels. It never depends on values, so all ranks choose the same."""

    def __init__(self, mode: Mode, attempt: Attempt = _attempt_alone) -> None:
        self.mode, self._attempt = mode, attempt
        self._verdicts: dict[tuple[Any, ...], bool] = {}
        self.too_wide: list[str] = []

    def for_operation(self, operation: str, tensor: Tensor, *widths: int) -> ModuleType | None:
        """The kernels for one of `trials.TRIALS` on this input, or None for the reference.

        They are imported late: a CPU install has no Triton, and a small job needs no Numba.
        """
        dtype = compute_dtype(tensor)
        mode = _suitable(tensor, dtype) if self.mode == "automatic" else self.mode
        if mode == "gpu" or (mode == "checked" and self.trusts(operation, tensor.device, dtype, *widths)):
            from dinrec.models.ops import gpu

            return gpu
        if mode == "cpu":
            from dinrec.models.ops import cpu

            return cpu
        return None

    @torch.compiler.assume_constant_result
    def trusts(self, operation: str, device: torch.device, dtype: torch.dtype, *widths: int) -> bool:
        """Whether a Triton kernel takes this type and these widths. On first use it is compared with its reference."""
        from dinrec.models.ops.trials import compare

        key = (operation, dtype, widths)
        if key not in self._verdicts:
            name = f"{operation} {'x'.join(map(str, widths))}"
            fits = max(widths) <= WIDEST
            if not fits:
                self.too_wide.append(name)
            check = partial(compare, operation, device, dtype, widths)
            self._verdicts[key] = fits and dtype != torch.float64 and self._attempt(name, check)
        return self._verdicts[key]


REFERENCE = KernelChoice("reference")
AUTOMATIC = KernelChoice("automatic")
"""For layers that nobody chose for, as in a model of the user's own."""


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product with `tensor` would run in."""
    device = tensor.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def _suitable(tensor: Tensor, dtype: torch.dtype) -> Mode:
    if tensor.is_cuda:
        return "checked"
    return "cpu" if tensor.is_cpu and dtype == torch.float32 and not torch.compiler.is_compiling() else "reference"
