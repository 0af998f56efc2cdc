"""Checkpoints by torch.distributed.checkpoint, which open on any number of ranks and under any plan."""

import pickle
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata

from dinrec.inputs.errors import UserError
from dinrec.trainer.progress import Progress
from dinrec.trainer.ranks import Ranks

_KEEP_LAST = 2


class Checkpoints:
    """Each is written under a draft name and then renamed, so that one that is there is whole."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self.ranks = folder, ranks

    def save(self, state: dict[str, Any], progress: Progress, stage: str) -> None:
        draft, final = self.folder / "draft", self._of_step(progress.steps["train"])
        if stage == "pretrain":
            final = final.with_name(f"{final.name}-pretrain-{progress.steps['pretrain']:09}")
        self.ranks.from_leader(lambda: shutil.rmtree(draft, ignore_errors=True))
        with _as_user_error(f"{draft}: the checkpoint can't be written"):
            dcp.save(state, storage_writer=dcp.FileSystemWriter(draft), process_group=self.ranks.host)
            self.ranks.from_leader(lambda: self._publish(draft, final, progress))

    def latest(self) -> tuple[Path, Progress] | None:
        def find() -> tuple[Path, Progress] | None:
            path = max(self.folder.glob("step-*"), default=None)
            return (path, Progress.model_validate_json((path / "progress.json").read_text())) if path else None

        return self.ranks.from_leader(find)

    def best(self) -> Path:
        """The checkpoint that validated best, or without validation the last."""
        if not (latest := self.latest()):
            raise UserError(f"{self.folder.parent} has no checkpoint yet")
        path, progress = latest
        return self._of_step(progress.best_step) if progress.validations else path

    def load(self, path: Path, state: dict[str, Any]) -> None:
        """Fill the tensors of `state`, which may be a part of what was saved."""
        with _as_user_error(f"{path}: the checkpoint can't be read"):
            dcp.load(state, storage_reader=_Reader(path), process_group=self.ranks.host)

    def _of_step(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"

    def _publish(self, draft: Path, final: Path, progress: Progress) -> None:
        (draft / "progress.json").write_text(progress.model_dump_json(indent=2))
        draft.rename(final)
        best = set(map(self._of_step, progress.steps_to_keep()))
        for old in set(sorted(self.folder.glob("step-*"))[:-_KEEP_LAST]) - best:
            shutil.rmtree(old.rename(draft))


@contextmanager
def _as_user_error(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Please use DTensor")  # TorchRec's tables are ShardedTensors
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"{what}: {cause}") from error
    except OSError as error:
        raise UserError(f"{what}: {error}") from error


class _Reader(dcp.FileSystemReader):
    """`.metadata` is a pickle, and a run may come from anyone, so it may only name the classes that belong in it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            metadata: Metadata = _Unpickler(file).load()
        return metadata


class _Unpickler(pickle.Unpickler):
    # BytesStorageMetadata is left out on purpose: it would make the loader unpickle an entry without limits.
    _ALLOWED = frozenset(
        f"{module}.{name}"
        for module, names in {
            "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
            "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
            "torch.distributed.checkpoint.filesystem": "_StorageInfo",
            "torch.serialization": "_get_layout",
            "torch": "Size float16 float32 int64",
            "pathlib": "PosixPath",
            "pathlib._local": "PosixPath",
        }.items()
        for name in names.split()
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"its .metadata names {module}.{name}, which has no place there")
        return super().find_class(module, name)
