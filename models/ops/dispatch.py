"""Whether an operation runs as a hand-written kernel or as its PyTorch body."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger("dinrec")

WIDEST = 128
"""Wider layers would not fit the registers of a Triton program."""

Trial = Callable[..., list[Tensor]]
"""Given a device and an operation's widths, runs it on fixed random inputs and returns outputs and gradients."""

Attempt = Callable[[str, Callable[[], object]], bool]
"""Runs a named check, which raises an error if it fails, and returns whether the kernel may be used."""


def _attempt_alone(name: str, check: Callable[[], object]) -> bool:
    try:
        check()
    except Exception as error:  # a missing compiler, too little shared memory or a wrong result alike
        log.warning("The Triton kernel %s failed its trial, so PyTorch takes over: %s", name, error)
        return False
    return True


class Trials:
    """The verdicts on Triton kernels. Each is compared with its body on first use."""

    def __init__(self, attempt: Attempt = _attempt_alone) -> None:
        self._attempt = attempt
        self.verdicts: dict[tuple[Any, ...], bool] = {}
        self.too_wide: list[str] = []

    def trusts(self, trial: Trial, device: torch.device, dtype: torch.dtype, *widths: int) -> bool:
        key = (trial, dtype, widths)
        if key not in self.verdicts:
            name = f"{trial.__name__.removesuffix('_trial')} {'x'.join(map(str, widths))}"
            if max(widths) > WIDEST:
                self.too_wide.append(name)
                self.verdicts[key] = False
            else:
                self.verdicts[key] = self._attempt(name, lambda: _compare(trial, device, dtype, widths))
        return self.verdicts[key]


_forced: list[str] = []
_trials = [Trials()]
_kernels: dict[str, ModuleType] = {}


@contextmanager
def using(kind: str, trials: Trials | None = None) -> Iterator[None]:
    """Run everything as "body", "cpu" or, with a GPU or Triton's interpreter, "gpu" (unchecked) or "checked"."""
    if kind in ("cpu", "gpu"):
        _load(kind)
    _forced.append(kind)
    _trials.append(trials or _trials[-1])
    try:
        yield
    finally:
        _forced.pop()
        _trials.pop()


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product with `tensor` would run in."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def kernels_for(tensor: Tensor, trial: Trial, *widths: int) -> ModuleType | None:
    """The kernels to use, or None for the body. The choice never depends on values, so all ranks make the same."""
    dtype = compute_dtype(tensor)
    kind = _forced[-1] if _forced else "checked" if tensor.is_cuda else None
    if kind == "checked":
        return _kernels["gpu"] if trusted(trial, tensor.device, dtype, *widths) else None
    if kind is None and tensor.is_cpu and dtype == torch.float32 and not torch.compiler.is_compiling():
        return _load("cpu")
    return _kernels.get(kind or "body")


@torch.compiler.assume_constant_result
def trusted(trial: Trial, device: torch.device, dtype: torch.dtype, *widths: int) -> bool:
    """Whether a Triton kernel takes this type and these widths, and has passed its trial."""
    return dtype != torch.float64 and _trials[-1].trusts(trial, device, dtype, *widths)


def _compare(trial: Trial, device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> None:
    """A kernel must be about as exact as the body."""

    def run(kind: str, dtype: torch.dtype) -> list[Tensor]:
        autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        with using(kind), torch.inference_mode(False), torch.enable_grad(), autocast:
            return [result.detach().double() for result in trial(device, *widths)]

    for exact, body, kernel in zip(run("body", torch.float32), run("body", dtype), run("gpu", dtype), strict=True):
        error, allowed = (kernel - exact).norm(), 3 * (body - exact).norm() + 1e-4 * exact.norm()
        if not error <= allowed:
            raise ArithmeticError(f"its error is {error:.3g}, where {allowed:.3g} is allowed")


def _load(kind: str) -> ModuleType:
    """Late: a CPU install has no Triton, and a small job needs no Numba."""
    if kind not in _kernels:
        _kernels[kind] = import_module(f"dinrec.models.ops.{kind}")
    return _kernels[kind]


def random_leaves(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Inputs for a trial: the same each time, and drawn without disturbing the caller's generator."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def with_gradients(output: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    """A trial's results."""
    (upstream,) = random_leaves(output.device, tuple(output.shape))
    return [output, *torch.autograd.grad(output, leaves, upstream.detach().to(output.dtype))]
