"""The three passes over a list of rows: look them up, add up their gradients, and update them.

Rows are numbered from 1, and 0 is filler. Each place in a step's lists is a slot. During the lookup every slot
writes its number to its row, and the one that stays is the row's elected slot. All of the row's gradients are added
there, and that slot alone updates it.
"""

import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-8)
FIRST_BETA, SECOND_BETA = tl.constexpr(0.9), tl.constexpr(0.999)

_FLOATS_PER_TILE = 2048


def tiling(slots: int, dim: int) -> tuple[int, tuple[int, int, int]]:
    """The number of programs, and a kernel's last three arguments."""
    padded = triton.next_power_of_2(dim)
    per_program = _FLOATS_PER_TILE // padded
    return triton.cdiv(slots, per_program), (dim, padded, per_program)


@triton.jit
def _my_rows(rows, count, SLOTS: tl.constexpr):
    """This program's slots, their rows counted from 0, and which of them are not filler."""
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    row = tl.load(rows + slot, slot < count, other=0) - 1
    return slot, row, row >= 0


@triton.jit
def _tile(row, wanted, D: tl.constexpr, DP: tl.constexpr):
    """The offsets and the mask of the wanted rows of a matrix."""
    column = tl.arange(0, DP)[None, :]
    return row[:, None].to(tl.int64) * D + column, wanted[:, None] & (column < D)


@triton.jit(do_not_specialize=["count", "first_slot"])
def look_up(rows, weights, vectors, elected, count, first_slot, D: tl.constexpr, DP: tl.constexpr, SLOTS: tl.constexpr):
    slot, row, real = _my_rows(rows, count, SLOTS)
    source, present = _tile(row, real, D, DP)
    target, inside = _tile(slot, slot < count, D, DP)
    tl.store(vectors + target, tl.load(weights + source, present, other=0.0), inside)
    if elected is not None:
        tl.store(elected + row, first_slot + slot, real)


@triton.jit(do_not_specialize=["count"])
def add_up(rows, gradients, elected, sums, count, D: tl.constexpr, DP: tl.constexpr, SLOTS: tl.constexpr):
    slot, row, real = _my_rows(rows, count, SLOTS)
    source, present = _tile(slot, real, D, DP)
    target, _ = _tile(tl.load(elected + row, real, other=0), real, D, DP)
    tl.atomic_add(sums + target, tl.load(gradients + source, present, other=0.0), present, sem="relaxed")


@triton.jit(do_not_specialize=["count", "first_slot"])
def update(
    rows, sums, elected, weights, first, second, decay, rates, count, first_slot,
    OPTIMIZER: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """`first` and `second` are the optimizer's state. `rates` has the learning rate and Adam's two bias corrections."""
    slot, row, real = _my_rows(rows, count, SLOTS)
    mine = tl.load(elected + row, real, other=-1) == first_slot + slot
    source, _ = _tile(first_slot + slot, mine, D, DP)
    at, mask = _tile(row, mine, D, DP)
    w = tl.load(weights + at, mask, other=0.0)
    g = tl.load(sums + source, mask, other=0.0)
    if decay is not None:
        g += tl.load(decay + row, mine, other=0.0)[:, None] * w
    if OPTIMIZER == "rowwise_adagrad":
        squares = tl.load(first + row, mine, other=0.0) + tl.sum(g * g, 1) / D
        tl.debug_barrier()  # several threads read a row's state, and none may see the new value
        tl.store(first + row, squares, mine)
        g /= tl.sqrt_rn(squares)[:, None] + EPSILON
    elif OPTIMIZER == "adagrad":
        squares = tl.load(first + at, mask, other=0.0) + g * g
        tl.store(first + at, squares, mask)
        g /= tl.sqrt_rn(squares) + EPSILON
    elif OPTIMIZER == "adam":
        mean = FIRST_BETA * tl.load(first + at, mask, other=0.0) + (1 - FIRST_BETA) * g
        squares = SECOND_BETA * tl.load(second + at, mask, other=0.0) + (1 - SECOND_BETA) * g * g
        tl.store(first + at, mean, mask)
        tl.store(second + at, squares, mask)
        g = mean / tl.load(rates + 1) / (tl.sqrt_rn(squares / tl.load(rates + 2)) + EPSILON)
    tl.store(weights + at, w - tl.load(rates) * g, mask)
