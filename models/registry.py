"""The towers that `model.name` can name. Reading a job imports none of them, and so no torch."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from dinrec.models.tower import Tower

T = TypeVar("T", bound="Tower")

_BUILT_IN = {"base": "Base", "din": "DIN", "dpn": "DPN"}
_registered: dict[str, type["Tower"]] = {}


def register_tower(name: str) -> Callable[[type[T]], type[T]]:
    """A class decorator that lets jobs name a `Tower` of your own.

    A job holds the name and never a module to import, so that opening someone's run can't execute code.
    """
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is one of dinrec's towers; choose another name")

    def register(tower: type[T]) -> type[T]:
        _registered[name] = tower
        return tower

    return register


def tower_names() -> list[str]:
    return [*_BUILT_IN, *_registered]


def tower_class(name: str) -> type["Tower"]:
    return _registered.get(name) or getattr(import_module("dinrec.models"), _BUILT_IN[name])
