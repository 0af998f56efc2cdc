"""Which files are for training, and which are held out."""

import re
from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import PurePosixPath

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.guess.names import words_of
from dinrec.inputs.guess.sample import header_of
from dinrec.inputs.reading.chunk import simplified
from dinrec.inputs.reading.files import File, find, full_name

SPLIT_WORDS = {
    "test": ("test", "testing", "holdout"),
    "valid": ("valid", "val", "validation", "dev", "eval"),
    "train": ("train", "training"),
}
_NO_DATA = re.compile(r"(?i)(^|/)(readme|licen[cs]e)[^/]*$|\.(md|toml|ya?ml|py|sh|ipynb|html|pdf|png|jpg)$")
_MOST_COMPARED = 20


@dataclass
class Splits:
    train: list[File]
    paths: dict[str, list[str]]
    """What the job says for each split that has files."""
    unused: list[str] = field(default_factory=list)

    def setting(self, split: str) -> str | list[str]:
        paths = self.paths[split]
        return paths[0] if len(paths) == 1 else paths


def find_splits(path: str, options: SourceConfig) -> Splits:
    files = find([path])
    groups = _by_split([file for file in files if is_data(file.name.rstrip(")"))] or files)
    train = groups.get("train") or groups.get(None)
    if not train:
        raise UserError(f"{path}: has valid and test files, but none to train on; name the training file")
    _check_alike(path, train, options)
    if len(train) == len(files):
        return Splits(train, {"train": [full_name(path)], **_beside(path, train[0])})
    used = {"train": train} | {split: groups[split] for split in ("valid", "test") if split in groups}
    paths = {split: _paths(chosen, files) for split, chosen in used.items()}
    return Splits(train, paths, _paths(groups.get(None, []), files) if "train" in groups else [])


def is_data(name: str) -> bool:
    return not _NO_DATA.search(name)


def address(file: File) -> str:
    """How a job names this file alone."""
    path = full_name(file.system.unstrip_protocol(file.path))
    return f"zip://{file.member}::{path}" if file.member else path


def _by_split(files: list[File]) -> dict[str | None, list[File]]:
    """A word that all the files have, such as the name of their folder, tells nothing."""
    words = [[re.sub(r"(set|data)?\d*$", "", word) for word in words_of(file.name)] for file in files]
    known = [word for spellings in SPLIT_WORDS.values() for word in spellings]
    shared = {word: min(own.count(word) for own in words) for word in known}
    groups: dict[str | None, list[File]] = {}
    for file, own in zip(files, words, strict=True):
        splits = (split for split, spellings in SPLIT_WORDS.items() if any(own.count(w) > shared[w] for w in spellings))
        groups.setdefault(next(splits, None), []).append(file)
    return groups


def _check_alike(path: str, files: list[File], options: SourceConfig) -> None:
    if len(files) == 1:
        return
    spread = files[:: 1 + len(files) // _MOST_COMPARED]
    headers = [set(map(simplified, header_of(file, options))) for file in spread]
    if not all(headers[0] <= header for header in headers):
        choices = ", ".join(map(address, spread))
        raise UserError(
            f"{path}: its files have different columns. Name the log or the training rows, as a file or a glob, "
            f"and a table of items with --items. There are {choices}"
        )


def _paths(chosen: list[File], files: list[File]) -> list[str]:
    """Their folder if it holds nothing else, and otherwise each file."""
    if len(chosen) > 1 and not chosen[0].member:
        folder = commonpath([str(PurePosixPath(file.path).parent) for file in chosen])
        whole = File(chosen[0].system, folder)
        if sum(file.path.startswith(f"{folder}/") for file in files) == len(chosen) == len(find([address(whole)])):
            return [address(whole)]
    return list(map(address, chosen))


def _beside(path: str, file: File) -> dict[str, list[str]]:
    """Files named like the training file, such as test.csv beside train.csv."""
    folder, _, name = full_name(path).rpartition("/")
    found = {}
    for split in ("valid", "test") if "train" in name else ():
        paths = [f"{folder}/{re.sub('train(ing)?', word, name)}" for word in SPLIT_WORDS[split]]
        if there := [path for path in paths if file.system.exists(path)]:
            found[split] = there[:1]
    return found
