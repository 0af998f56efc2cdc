"""The fast ways through a step, and an account of which of them a job really took."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from dinrec.inputs.errors import UserError
from dinrec.models.ops.dispatch import KernelChoice, Mode
from dinrec.models.tower import Tower

log = logging.getLogger("dinrec")


class Shortcut:
    """One fast way. A job may have a reason not to try it; if it is tried and fails, that is a fallback."""

    def __init__(self, name: str, strict: bool, why_not: str | None) -> None:
        self.name, self._strict = name, strict
        self.reasons = [why_not] if why_not else []
        self.used = False

    @property
    def open(self) -> bool:
        """Whether nothing speaks against it so far."""
        return not self.reasons

    def why_not(self) -> list[str]:
        return self.reasons

    def attempt(self, what: str, action: Callable[[], object]) -> bool:
        """Whether `action` works on every rank. All ranks must call this together, so that they take the same way."""
        problem = None
        try:
            action()
        except Exception as error:  # a missing compiler, too little shared memory or a wrong result alike
            log.debug("%s failed", what, exc_info=True)
            problem = describe(what, error)
        if problem := first_problem(problem):
            self.fall_back(problem)
            return False
        self.used = True
        return True

    def fall_back(self, problem: str) -> None:
        self.reasons.append(problem)
        if self._strict:
            raise UserError(f"{problem}. With train.strict, that is an error; without it, training takes a slower way.")
        if dist.get_rank() == 0:
            log.warning("%s. Training takes a slower way.", problem)


class Kernels(Shortcut):
    """The tower's hand-written kernels: Numba's on a CPU, and on a GPU each Triton kernel that passes its trial."""

    def __init__(self, mode: Mode, strict: bool, why_not: str | None) -> None:
        super().__init__("kernels", strict, why_not)
        self.choice = KernelChoice(mode, self._try_kernel)

    def set_on(self, tower: Tower) -> None:
        tower.use_kernels(self.choice)
        self.used |= self.choice.mode == "cpu"  # these have no trial that would say so

    def why_not(self) -> list[str]:
        return [*self.reasons, *(f"{name} is too wide for its kernel" for name in self.choice.too_wide)]

    def _try_kernel(self, name: str, check: Callable[[], object]) -> bool:
        return self.attempt(f"The trial of the Triton kernel {name}", check)


def describe(what: str, error: BaseException) -> str:
    """With the first line of the error that began it, since failing to clean up often raises others."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    where = f" on rank {dist.get_rank()}" if dist.get_world_size() > 1 else ""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{what} failed{where} ({type(error).__name__}: {first_line})"


def first_problem(mine: str | None) -> str | None:
    """That of the lowest rank that has one."""
    problems = [mine] * dist.get_world_size()
    if len(problems) > 1:
        dist.all_gather_object(problems, mine)
    return next(filter(None, problems), None)


def account(*shortcuts: Shortcut) -> dict[str, Any]:
    """As `metrics.json` has it. `why_not` is null only where the whole of a shortcut was taken."""
    return {
        shortcut.name: {
            "used": shortcut.used,
            "why_not": "; ".join(shortcut.why_not()) or (None if shortcut.used else "no step needed it"),
        }
        for shortcut in shortcuts
    }


def in_words(path: Mapping[str, Any]) -> str:
    """An `account`, for the log."""
    return ", ".join(
        f"{name} {'yes' if part['used'] else 'no'}" + (f" ({part['why_not']})" if part["why_not"] else "")
        for name, part in path.items()
    )
