"""Operations on jagged histories.

Each stands once, in plain PyTorch, in `attention.py`, `dice.py` or `jagged.py` here. Behind the same function,
`cpu/` and `gpu/` hold hand-written kernels, and `dispatch.py` says when those are used.
"""
