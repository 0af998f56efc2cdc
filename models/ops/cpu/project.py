"""The activation unit's first layer: each candidate's events times that candidate's matrix.

For `concat` the matrix is W + diag(e_T) V. Building it per candidate halves the products and leaves e_T * e_k
unbuilt. For `outer` the matrices are given, and the kernels get a candidate of no width.
"""

import numpy as np
import torch
from torch import Tensor

from dinrec.models.ops.cpu.tiles import Array, add_product, helper, kernel, parts, prange, share
from dinrec.models.ops.jagged import whole_requests


def project_forward(
    events: Tensor, shift: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor, starts: Tensor,
    real: Tensor,
) -> Tensor:  # fmt: skip
    output = shift.new_empty(len(real), shift.shape[1])
    output[offsets[-1] :] = 0
    _forward(events, shift, matrices, shift[:, :0] if candidate is None else candidate, offsets, starts, output)
    return output


def project_backward(
    gradient: Tensor, events: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor, starts: Tensor
) -> list[Tensor]:
    of_events, of_shift = events.new_zeros(events.shape), events.new_zeros(len(starts), gradient.shape[1])
    if candidate is None:
        given, of_matrices = of_shift[:, :0], events.new_empty(matrices.shape)
    else:
        given, of_matrices = candidate, events.new_zeros(2 * parts(), *matrices.shape[1:])
    of_candidate = torch.zeros(given.shape)
    layout = offsets, starts, whole_requests(starts, parts())
    results = of_events, of_shift, of_matrices, of_candidate
    _backward(gradient, events, matrices, matrices[:2].mT, given, *layout, *results)
    if candidate is None:
        return [of_events, of_shift, of_matrices]
    return [of_events, of_shift, of_matrices.unflatten(0, (-1, 2)).sum(0), of_candidate]


@helper
def _clear(values: Array) -> None:
    for i in range(len(values)):
        values[i] = 0


@kernel
def _forward(
    parts: int, events: Array, shift: Array, matrices: Array, candidate: Array, offsets: Array, starts: Array,
    output: Array,
) -> None:  # fmt: skip
    _, width, hidden = matrices.shape
    for part in prange(parts):
        built = np.empty((width, hidden), np.float32)
        for b in range(*share(len(shift), part, parts)):
            start, stop = offsets[b], offsets[b + 1]
            if start == stop:
                continue
            for d in range(candidate.shape[1]):
                q = candidate[b, d]
                for h in range(hidden):
                    built[d, h] = matrices[0, d, h] + q * matrices[1, d, h]
            rows = output[start:stop]
            for i in range(len(rows)):
                for h in range(hidden):
                    rows[i, h] = shift[b, h]
            seen = events[starts[b] : starts[b] + stop - start]
            add_product(rows, seen, built if candidate.shape[1] else matrices[b])


@kernel
def _backward(
    parts: int, gradient: Array, events: Array, matrices: Array, transposed: Array, candidate: Array, offsets: Array,
    starts: Array, edges: Array, of_events: Array, of_shift: Array, of_matrices: Array, of_candidate: Array,
) -> None:  # fmt: skip
    _, width, hidden = matrices.shape
    concat = candidate.shape[1] > 0
    for part in prange(parts):
        built, scratch = np.empty((hidden, width), np.float32), np.empty((width, hidden), np.float32)
        for b in range(edges[part], edges[np.int64(part) + 1]):
            start, stop = offsets[b], offsets[b + 1]
            if start == stop and concat:
                continue
            for h in range(hidden):
                if concat:
                    for d in range(width):
                        built[h, d] = transposed[0, h, d] + candidate[b, d] * transposed[1, h, d]
                else:
                    for d in range(width):
                        built[h, d] = matrices[b, d, h]
            upstream, of_matrix = gradient[start:stop], scratch if concat else of_matrices[b]
            first, end = starts[b], starts[b] + stop - start
            _clear(of_matrix.ravel())
            add_product(of_events[first:end], upstream, built)
            add_product(of_matrix, events[first:end].T, upstream)
            for i in range(len(upstream)):
                for h in range(hidden):
                    of_shift[b, h] += upstream[i, h]
            if concat:
                of_w, of_v = of_matrices[2 * np.int64(part)], of_matrices[2 * np.int64(part) + 1]
                for d in range(width):
                    q, total = candidate[b, d], np.float32(0)
                    for h in range(hidden):
                        total += scratch[d, h] * matrices[1, d, h]
                        of_w[d, h] += scratch[d, h]
                        of_v[d, h] += scratch[d, h] * q
                    of_candidate[b, d] = total
