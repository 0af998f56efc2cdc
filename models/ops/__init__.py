"""Operations on histories.

`pairs.py` says what they mean. Each stands in plain PyTorch for training's layout (`segments.py`) and for an export's
(`grid.py`). Behind the same methods, `cpu/` and `gpu/` hold hand-written kernels, and `dispatch.py` chooses them.
"""
