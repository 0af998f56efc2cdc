"""The tower's part of a step as one CUDA graph, so that the host launches it once instead of hundreds of times.

Lookups stay outside: FBGEMM reads its learning rate and Adam's step on the host, and a graph would freeze them.
Filler is added after the lookup, so it touches no row of any table.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

log = logging.getLogger("dinrec")

Work = Callable[[], list[Tensor]]
Recorder = Callable[[Work], tuple[list[Tensor], Work]]
"""Does the work once, and returns its results with a call that does it again."""

_HEADROOM = 17 / 16
_QUANTUM = 256


class Captured:
    """Runs `update` on buffers of fixed shapes, whose rows past a batch's own are zero.

    There is one graph. A batch that outgrows it gets a new one that is a sixteenth larger than needed, so
    an epoch makes few captures: n of them take a batch 1.06^n times as large as the first.
    """

    def __init__(self, update: Callable[..., Tensor], record: Recorder) -> None:
        self._update, self._record = update, record
        self._room: list[int] = []
        self._buffers: list[Any] = []
        self._replay: Work | None = None
        self.captures = 0

    def __call__(self, arguments: tuple[Any, ...], growing: Sequence[Sequence[Any]], most: Sequence[int]) -> Tensor:
        """`growing` has groups of arguments whose rows vary, and `most` each group's largest count on any rank.

        NCCL requires all ranks to capture at the same steps, which is why they go by the same counts.
        """
        leaves, structure = tree_flatten(arguments)
        if not self._room or any(rows > room for rows, room in zip(most, self._room, strict=True)):
            self._allocate(leaves, growing, most)
        pairs = [(leaf, buffer) for leaf, buffer in zip(leaves, self._buffers, strict=True) if leaf is not None]
        with torch.no_grad():
            for leaf, buffer in pairs:
                buffer[: len(leaf)] = leaf
                if len(leaf) < len(buffer):
                    buffer[len(leaf) :] = 0
        trained = [buffer for leaf, buffer in pairs if leaf.requires_grad]

        def work() -> list[Tensor]:
            for buffer in trained:
                buffer.grad = None
            return [self._update(*tree_unflatten(self._buffers, structure)), *(buffer.grad for buffer in trained)]

        if self._replay is None:
            (loss, *gradients), self._replay = self._record(work)
            self.captures += 1
        else:
            loss, *gradients = self._replay()
        sources = [leaf for leaf, _ in pairs if leaf.requires_grad]
        # The base model, for one, takes no gradient to a history's candidate.
        used = [(leaf, g[: len(leaf)]) for leaf, g in zip(sources, gradients, strict=True) if g is not None]
        torch.autograd.backward(*zip(*used, strict=True))
        return loss.clone()

    def _allocate(self, leaves: list[Any], growing: Sequence[Sequence[Any]], most: Sequence[int]) -> None:
        wanted = [(int(rows * _HEADROOM) // _QUANTUM + 1) * _QUANTUM for rows in most]
        self._room = [max(pair) for pair in zip(wanted, self._room or wanted, strict=True)]
        rooms = {id(tensor): room for group, room in zip(growing, self._room, strict=True) for tensor in group}
        self._replay, self._buffers = None, []
        for leaf in leaves:
            buffer = None
            if leaf is not None:
                buffer = leaf.new_empty(
                    rooms.get(id(leaf), len(leaf)), *leaf.shape[1:], requires_grad=leaf.requires_grad
                )
                if id(leaf) in rooms:
                    torch._dynamo.maybe_mark_dynamic(buffer, 0)  # one compilation serves every size
            self._buffers.append(buffer)


def record_cuda_graph(work: Work) -> tuple[list[Tensor], Work]:
    """The first run is a real step, and also the warm-up that capturing needs. The capture itself runs nothing."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = work()
    torch.cuda.synchronize()
    failures = torch.zeros((), device="cuda")
    try:
        # The loader's threads go on copying batches meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = work()
    except RuntimeError as error:
        log.warning("The step can't be captured in a CUDA graph, so it runs kernel by kernel: %s", error)
        failures += 1
    dist.all_reduce(failures)  # NCCL can't pair one rank's captured collective with another's plain one
    if failures:
        return first, work

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return first, replay
