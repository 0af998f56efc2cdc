"""Whether the installed FBGEMM can run on a device."""

import fbgemm_gpu  # noqa: F401  (it registers the operators)
import torch


def has_kernels_for(device: torch.device) -> bool:
    """Each build covers other GPUs and doesn't list them, so this launches one small kernel."""
    try:
        offsets = torch.zeros(1, dtype=torch.int64, device=device)
        torch.ops.fbgemm.offsets_range(offsets, 2).cpu()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return False
    return True
