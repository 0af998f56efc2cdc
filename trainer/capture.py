"""The tower's part of a step as one CUDA graph, so that the host launches it once instead of hundreds of times.

Lookups stay outside: FBGEMM reads its learning rate and Adam's step on the host, and a graph would freeze them.
Filler is added after the lookup, so it touches no row of any table.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from dinrec.trainer.shortcuts import Shortcut

Work = Callable[[], list[Tensor]]

_HEADROOM = 17 / 16
_QUANTUM = 256


class Captured:
    """Runs `update` on buffers of fixed shapes, whose rows past a batch's own are zero.

    There is one graph. A batch that outgrows it gets a new one that is a sixteenth larger than needed, so
    an epoch makes few captures: n of them take a batch 1.06^n times as large as the first.
    Where the shortcut is not open, `update` runs on the same buffers, kernel by kernel.
    """

    def __init__(self, update: Callable[..., Tensor], shortcut: Shortcut) -> None:
        self._update, self._shortcut = update, shortcut
        self._rooms: list[int] = []
        self._buffers: list[Any] = []
        self._replay: Work | None = None
        self.captures = 0

    def __call__(self, arguments: tuple[Any, ...], growing: Sequence[tuple[Tensor, int]]) -> Tensor:
        """`growing` has the arguments whose rows vary, each with its largest number of rows on any rank.

        NCCL requires all ranks to capture at the same steps, which is why they go by the same numbers.
        """
        leaves, structure = tree_flatten(arguments)
        if not self._buffers or any(rows > room for (_, rows), room in zip(growing, self._rooms, strict=True)):
            self._allocate(leaves, growing)
        pairs = [pair for pair in zip(leaves, self._buffers, strict=True) if isinstance(pair[0], Tensor)]
        _fill(pairs)
        trained = [(leaf, buffer) for leaf, buffer in pairs if leaf.requires_grad]
        if self._replay is None:
            work = self._work(tree_unflatten(self._buffers, structure), [buffer for _, buffer in trained])
            (loss, *gradients), self._replay = self._record(work)
            self.captures += 1
        else:
            loss, *gradients = self._replay()
        # The base model, for one, takes no gradient to a history's candidate.
        used = [(leaf, g[: len(leaf)]) for (leaf, _), g in zip(trained, gradients, strict=True) if g is not None]
        torch.autograd.backward(*zip(*used, strict=True))
        return loss.clone()

    def release(self) -> None:
        """NCCL can't end a process group while a graph with its collectives is alive."""
        self._replay, self._buffers = None, []

    def _allocate(self, leaves: list[Any], growing: Sequence[tuple[Tensor, int]]) -> None:
        self.release()
        wanted = [(int(rows * _HEADROOM) // _QUANTUM + 1) * _QUANTUM for _, rows in growing]
        self._rooms = [max(pair) for pair in zip(wanted, self._rooms or wanted, strict=True)]
        rooms = {id(tensor): room for (tensor, _), room in zip(growing, self._rooms, strict=True)}
        self._buffers = [
            leaf.new_empty(rooms.get(id(leaf), len(leaf)), *leaf.shape[1:], requires_grad=leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        ]

    def _work(self, arguments: Sequence[Any], trained: list[Any]) -> Work:
        def work() -> list[Tensor]:
            for buffer in trained:
                buffer.grad = None
            return [self._update(*arguments), *(buffer.grad for buffer in trained)]

        return work

    def _record(self, work: Work) -> tuple[list[Tensor], Work]:
        """Do the work once, and return its results with a call that does it again.

        The first run is a real step, and also the warm-up that capturing needs. The capture itself runs nothing.
        """
        if not self._shortcut.open:
            return work(), work
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        results: list[Tensor] = []

        def capture() -> None:
            # After a failure, `graph` would leave the side stream current. The loader's threads go on meanwhile.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                results.extend(work())

        def replay() -> list[Tensor]:
            graph.replay()
            return results

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first = work()
        torch.cuda.synchronize()
        self._shortcut.used = self._shortcut.attempt("Capturing the step in a CUDA graph", capture)
        return first, replay if self._shortcut.used else work


@torch.no_grad()
def _fill(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy each tensor to the start of its buffer, and clear the rest."""
    for tensor, buffer in pairs:
        rows = tensor.shape[0]
        if rows == buffer.shape[0]:
            buffer.copy_(tensor)
        else:
            buffer[:rows].copy_(tensor)
            buffer[rows:].zero_()
