"""Tables that lie whole on one GPU, read and updated in place by Triton kernels.

The memory and the optimizer state stay FBGEMM's, so checkpoints don't show which way a run took. FBGEMM's own
update sorts every id and reads its learning rate on the host. These kernels do neither, so a CUDA graph can hold them.
"""
