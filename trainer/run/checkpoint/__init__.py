"""Checkpoints in the format of torch.distributed.checkpoint, which open on any ranks and under any plan."""
