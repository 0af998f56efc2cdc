"""The job's `[model]` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, cast

from pydantic import ConfigDict, Field, ValidationInfo, create_model, field_validator, model_validator

from dinrec.models.registry import ENCODERS, HEADS, EncoderConfig, HeadConfig, PartConfig, Settings, part_config

Activation = Literal["dice", "prelu", "relu"]
Attention = Literal["concat", "outer"]
Layers = list[Annotated[int, Field(ge=1, le=16_384)]]


class ModelConfig(Settings):
    """These keys are for all parts. Any other key is a part's name, with that part's own settings."""

    model_config = ConfigDict(extra="allow")

    name: str = "din"
    """The encoder of the histories: `sum` (also called `base`), `din`, `dpn`, or [your own](extending.md)."""
    head: str = "mlp"
    """What turns the features and the encoders' vectors into a logit: `mlp`, `cross`, or your own."""
    dim: int = Field(32, ge=4, le=1024)
    """Floats per field, a multiple of 4."""
    attention: Attention = "concat"
    """What the activation unit sees of an event and the candidate."""
    attention_layers: Layers = Field([80, 40], min_length=1)
    """The activation unit's hidden widths."""
    head_layers: Layers = Field([200, 80])
    """The head's hidden widths."""
    activation: Activation = "dice"
    """The activation in both."""
    softmax: bool = False
    """Normalise each history's attention weights."""
    paper: bool = False
    """The papers' exact models: no positions, no extra inputs to the head, and `outer` unless told otherwise."""

    @property
    def parts(self) -> dict[str, PartConfig]:
        """The parts' sections that the job has."""
        return dict(self.model_extra or {})

    @property
    def encoder_config(self) -> EncoderConfig:
        return cast(EncoderConfig, self.parts.get(self.name) or ENCODERS[self.name]())

    @property
    def head_config(self) -> HeadConfig:
        return cast(HeadConfig, self.parts.get(self.head) or HEADS[self.head]())

    def completed(self) -> Self:
        """With a section for each part in use that has settings, and for no other. This imports those parts."""
        shared = {key: getattr(self, key) for key in self.model_fields_set if key not in self.parts}
        used = {self.name: self.encoder_config, self.head: self.head_config}
        return self.model_validate(shared | {name: part for name, part in used.items() if type(part).model_fields})

    @model_validator(mode="before")
    @classmethod
    def _read_parts(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        sections = {key: value for key, value in given.items() if key not in cls.model_fields}
        for key, registry in (("name", ENCODERS), ("head", HEADS)):
            if given.get(key) in registry.added():  # it may have required settings, and pickles with its class
                sections.setdefault(given[key], {})
            elif isinstance(given.get(key), str) and not part_config(given[key]):
                sections.pop(given[key], None)  # the unknown name is the mistake to show
        # Validating them as one model gives each mistake its whole dotted key.
        fields: dict[str, Any] = {name: (config, ...) for name in sections if (config := part_config(name))}
        parts = dict(create_model("Parts", __base__=Settings, **fields).model_validate(sections))
        defaults = {"attention": "outer"} if given.get("paper") else {}
        shared = {key: value for key, value in given.items() if key in cls.model_fields}
        return defaults | shared | parts

    @field_validator("name", "head")
    @classmethod
    def _known_part(cls, name: str, info: ValidationInfo) -> str:
        known = (ENCODERS if info.field_name == "name" else HEADS).names()
        if name not in known:
            listed = ", ".join(map(repr, known))
            raise ValueError(f"{name!r} is not among {listed}; a part of your own needs the script that registers it")
        return name

    @field_validator("dim")
    @classmethod
    def _whole_vectors(cls, dim: int) -> int:
        if dim % 4:
            raise ValueError(f"must be a multiple of 4, as FBGEMM requires; use {dim - dim % 4} or {dim + -dim % 4}")
        return dim
