"""The encoders and heads that a job can name. Each is registered as its settings, which build it.

A job holds names and never a module to import, so opening someone's run can't execute code. One of dinrec's own
parts is imported only when it is needed, so reading a job usually needs no torch.
"""

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from dinrec.models.spec import HistorySpec, TableSet

if TYPE_CHECKING:
    from dinrec.models.config import ModelConfig
    from dinrec.models.parts import Encoder, Head


class Settings(BaseModel):
    """A section of a job. It takes no unknown key and converts no type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class PartConfig(Settings):
    """The section `[model.NAME]`."""

    TRAINING_ONLY: ClassVar[frozenset[str]] = frozenset()
    """The keys that don't shape the weights, and so may differ in a warm start."""

    def check(self, histories: Sequence[str]) -> None:
        """Raise a ValueError, as `KEY: what is wrong`, if the settings don't fit a job with these histories."""


class EncoderConfig(PartConfig):
    @abstractmethod
    def build(self, model: "ModelConfig", history: HistorySpec) -> "Encoder":
        """The encoder of one history."""

    def own_tables(self, history: HistorySpec) -> TableSet | None:
        """Tables for some of the history's `stored_fields`, whose vectors arrive as `History.own_events`."""
        return None


class HeadConfig(PartConfig):
    @abstractmethod
    def build(self, model: "ModelConfig", width: int, outputs: int) -> "Head":
        """A head from `width` floats to `outputs` logits."""


Config = TypeVar("Config", bound=PartConfig)
Registered = TypeVar("Registered", bound=type)


class Registry(Generic[Config]):
    def __init__(self, package: str, aliases: Mapping[str, str]) -> None:
        self._package, self._aliases = package, aliases
        self.built_in = [module.name for module in pkgutil.iter_modules(import_module(package).__path__)]
        self._configs: dict[str, type[Config]] = {}

    def names(self) -> list[str]:
        return sorted({*self._aliases, *self.built_in, *self._configs})

    def added(self) -> list[str]:
        """The names that a user's script has registered."""
        return [name for name in self._configs if name not in self.built_in]

    def __getitem__(self, name: str) -> type[Config]:
        name = self._aliases.get(name, name)
        if name in self.built_in:
            import_module(f"{self._package}.{name}")
        return self._configs[name]

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """A class decorator that lets jobs name a part, and set its keys under `[model.NAME]`."""

        def add(config: Registered) -> Registered:
            from dinrec.models.config import ModelConfig

            is_built_in = config.__module__ == f"{self._package}.{name}"
            others = [other for registry in REGISTRIES if registry is not self for other in registry.names()]
            if not is_built_in and name in (*self.built_in, *self._aliases, *others, *ModelConfig.model_fields):
                raise ValueError(f"{name!r} already has a meaning under [model]; choose another name")
            self._configs[name] = config
            return config

        return add


ENCODERS = Registry[EncoderConfig]("dinrec.models.encoders", aliases={"base": "sum"})
HEADS = Registry[HeadConfig]("dinrec.models.heads", aliases={})
REGISTRIES: list[Registry[EncoderConfig] | Registry[HeadConfig]] = [ENCODERS, HEADS]

register_encoder = ENCODERS.register
register_head = HEADS.register


def part_config(name: str) -> type[PartConfig] | None:
    """The settings of the encoder or head with this name, if there is one."""
    return next((registry[name] for registry in REGISTRIES if name in registry.names()), None)
