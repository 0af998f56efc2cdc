"""Train a job, then evaluate or score with the run that it leaves."""

from typing import Any

import lazy_loader

from dinrec.trainer.distributed.versions import check_versions

# Lazy, so that reading a job does not wait for torch. The names are listed in __init__.pyi.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in ("evaluate", "explain", "export", "predict", "train"):
        check_versions()
    return _load(name)
