"""Everything between the looked-up vectors and the logit: an encoder for each history, and a head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinrec.models.config import ModelConfig
from dinrec.models.inputs import History, Inputs
from dinrec.models.layers.dice import Dice
from dinrec.models.ops.dispatch import AUTOMATIC, KernelChoice
from dinrec.models.parts import Encoder, Pretraining
from dinrec.models.spec import InputSpec


class Scored(NamedTuple):
    logits: Tensor
    """[B]"""
    losses: list[Tensor]
    """[B] each, the encoders' auxiliary losses."""


class Tower(nn.Module):
    """It is replicated on every rank."""

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        self.spec, self.kernels = spec, AUTOMATIC
        encoders = [config.encoder_config.build(config, history) for history in spec.histories]
        self.encoders = nn.ModuleList(encoders)
        self.head = config.head_config.build(config, spec.features_width + sum(e.width for e in encoders), 1)
        for encoder in encoders:
            encoder.add_layers()

    def forward(self, inputs: Inputs) -> Scored:
        encoded = [encoder(history) for encoder, history in zip(self.encoders, self.histories(inputs), strict=True)]
        joined = torch.cat([inputs.features, *(each.vector for each in encoded)], 1)
        logits = self.head(joined, inputs.real).squeeze(1)
        return Scored(logits, [each.loss for each in encoded if each.loss is not None])

    def histories(self, inputs: Inputs) -> list[History]:
        """As the encoders take them."""
        return [
            History(events, candidate, inputs.real, layout.pairs(events, inputs.real, self.kernels), own_events)
            for events, candidate, layout, own_events in inputs.histories
        ]

    def encoder(self, index: int) -> Encoder:
        encoder = self.encoders[index]
        assert isinstance(encoder, Encoder)
        return encoder

    def pretrainings(self) -> dict[int, Pretraining]:
        """By the index of their history."""
        stages = {index: self.encoder(index).pretraining() for index in range(len(self.encoders))}
        return {index: stage for index, stage in stages.items() if stage}

    def click_parameters(self) -> dict[str, nn.Parameter]:
        """All but those that are pre-trained."""
        frozen = {id(p) for stage in self.pretrainings().values() for p in stage.module.parameters()}
        return {name: p for name, p in self.named_parameters() if id(p) not in frozen}

    def use_kernels(self, kernels: KernelChoice) -> None:
        for module in self.modules():
            if isinstance(module, Tower | Dice):
                module.kernels = kernels
