import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # before anything imports Triton, as torch's CUDA build soon does
    os.environ["TRITON_INTERPRET"] = "1"

from dinrec.trainer.distributed.ranks import joined
from jobs import write_job

with suppress(ImportError):  # `make gpu-test` needs pytest alone
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")

# Tests run side by side, and several start ranks of their own.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def job_file(tmp_path_factory):
    """A small job with every kind of feature. Tests must leave its files alone."""
    return write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture
def alone():
    with joined() as ranks:
        yield ranks
