"""The tower's part of a step as one CUDA graph, so that the host launches it once instead of hundreds of times.

Lookups stay outside: FBGEMM reads its learning rate and Adam's step on the host, and a graph would freeze them.
Filler is added after the lookup, so it touches no row of any table.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from dinrec.trainer.training.shortcuts import Shortcut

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
        self._arguments: tuple[Any, ...] = ()
        """The buffers, nested as `update` takes them."""
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_results: list[Any] = []
        self.captures = 0
        """How many sets of buffers there have been."""

    def __call__(self, arguments: tuple[Any, ...], growing: Sequence[tuple[Tensor, int]]) -> Tensor:
        """`growing` has the arguments whose rows vary, each with its largest number of rows on any rank.

        NCCL requires all ranks to capture at the same steps, which is why they go by the same numbers.
        """
        leaves, structure = tree_flatten(arguments)
        outgrown = not self._buffers or any(rows > room for (_, rows), room in zip(growing, self._rooms, strict=True))
        if outgrown:
            self._allocate(leaves, growing)
            self._arguments = tree_unflatten(self._buffers, structure)
        _fill([pair for pair in zip(leaves, self._buffers, strict=True) if isinstance(pair[0], Tensor)])
        if self._graph:
            self._graph.replay()
            loss, *gradients = self._graph_results
        elif outgrown and self._shortcut.open:
            loss, *gradients = self._run_and_capture()
        else:
            loss, *gradients = self._run()
        # An encoder need not use all its inputs: `sum` takes no gradient to the candidate.
        pairs = zip(_trained(leaves), gradients, strict=True)
        used = [(leaf, gradient[: len(leaf)]) for leaf, gradient in pairs if gradient is not None]
        torch.autograd.backward(*zip(*used, strict=True))
        return loss.clone()

    def release(self) -> None:
        """NCCL can't end a process group while a graph with its collectives is alive."""
        self._graph, self._graph_results, self._buffers, self._arguments = None, [], [], ()

    def _allocate(self, leaves: list[Any], growing: Sequence[tuple[Tensor, int]]) -> None:
        self.release()
        self.captures += 1
        wanted = [(int(rows * _HEADROOM) // _QUANTUM + 1) * _QUANTUM for _, rows in growing]
        self._rooms = [max(pair) for pair in zip(wanted, self._rooms or wanted, strict=True)]
        rooms = {id(tensor): room for (tensor, _), room in zip(growing, self._rooms, strict=True)}
        self._buffers = [
            leaf.new_empty(rooms.get(id(leaf), len(leaf)), *leaf.shape[1:], requires_grad=leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        ]

    def _run(self) -> list[Any]:
        """The loss, and the gradient of each buffer that takes one."""
        for buffer in _trained(self._buffers):
            buffer.grad = None
        loss = self._update(*self._arguments)
        return [loss, *(buffer.grad for buffer in _trained(self._buffers))]

    def _run_and_capture(self) -> list[Any]:
        """The run is a real step, and also the warm-up that capturing needs. The capture itself runs nothing."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results = self._run()
        torch.cuda.synchronize()
        self._shortcut.used = self._shortcut.attempt(
            "Capturing the step in a CUDA graph", partial(self._capture, stream)
        )
        if not self._shortcut.used:  # perhaps on another rank
            self._graph, self._graph_results = None, []
        return results

    def _capture(self, stream: torch.cuda.Stream) -> None:
        graph = torch.cuda.CUDAGraph()
        # After a failure, `graph` would leave the side stream current. The loader's threads go on meanwhile.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = self._run()
        self._graph, self._graph_results = graph, results


def _trained(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]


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
