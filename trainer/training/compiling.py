"""torch.compile, which fuses what lies between the Triton kernels, on all ranks or on none."""

from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from dinrec.trainer.training.shortcuts import Shortcut, describe, first_problem

_WHAT = "Compiling the tower"
_JOBS_IN_A_PROCESS = 256
"""Dynamo counts each job's tower as a recompilation of the same function, and by default allows eight."""


class Compiled:
    """A compiled loss may send its collectives in another order than a plain one, so the ranks agree before it runs."""

    def __init__(self, loss: Callable[..., Tensor], shortcut: Shortcut, backend: Any) -> None:
        self._plain, self._shortcut = loss, shortcut
        self._lower = torch._dynamo.lookup_backend(backend)
        self._compiled = torch.compile(loss, backend=self._lower_on_all_ranks, fullgraph=True)
        self._problem: str | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        if self._shortcut.open:
            try:
                with torch._dynamo.config.patch(recompile_limit=_JOBS_IN_A_PROCESS):
                    loss = self._compiled(*arguments)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                # If tracing failed, the other ranks have not heard of it yet.
                self._shortcut.used = False
                self._shortcut.fall_back(str(self._problem or first_problem(describe(_WHAT, error))))
            else:
                self._shortcut.used = True
                return loss
        return self._plain(*arguments)

    def _lower_on_all_ranks(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        lowered, problem = None, None
        try:
            # The backward pass is compiled now too. Later, its failure would strand the other ranks.
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                lowered = self._lower(graph, inputs)
        except torch._dynamo.exc.RestartAnalysis:
            raise  # not a failure: Dynamo traces again
        except Exception as error:
            problem = describe(_WHAT, error)
        self._problem = first_problem(problem)
        if self._problem:
            raise RuntimeError(self._problem)
        return lowered
