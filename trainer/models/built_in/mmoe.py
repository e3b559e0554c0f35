"""Multi-gate mixture of experts (Ma et al., 2018)."""

import torch
from torch import Tensor, nn

from trainer.models.config import MmoeConfig
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import Top, bottom_mlp, concat_features, dims, mlp, wire_bottom
from trainer.models.wiring import Wiring, label_key


class Mmoe(nn.Module):
    """logit[t] = tower[t](sum over e of softmax(gate[t] x)[e] * expert[e](x)), for each label t."""

    def __init__(self, shapes: Shapes, config: MmoeConfig) -> None:
        super().__init__()
        self.names = tuple(shapes.features)
        self.bottom, bottom_width = bottom_mlp(config, shapes)
        width = bottom_width + sum(dims(shapes))
        self.experts = nn.ModuleList(
            mlp([width, *config.expert], config.dropout) for _ in range(config.experts)
        )
        self.gates = nn.Linear(width, len(shapes.labels) * config.experts, bias=False)
        self.towers = nn.ModuleList(
            Top([config.expert[-1], *config.top], outputs, config.dropout)
            for outputs in shapes.widths.values()
        )

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        x = concat_features(self.bottom(inputs.dense), inputs, self.names)
        experts = torch.stack([expert(x, inputs.seeds) for expert in self.experts], dim=1)
        gate_weights = self.gates(x).unflatten(1, (len(self.towers), -1)).softmax(dim=2)
        mixed = gate_weights @ experts  # [batch, labels, width]
        logits = [tower(mixed[:, t], inputs.seeds) for t, tower in enumerate(self.towers)]
        return torch.cat(logits, dim=1)

    def wire(self, wiring: Wiring) -> None:
        x = wire_bottom(wiring, self.bottom) + wiring.features()
        for layer in (*self.experts, self.gates):
            wiring.reads(layer, x)
        wiring.writes(self.gates, wiring.labels(width=len(self.experts)))
        for label, tower in zip(wiring.shapes.labels, self.towers, strict=True):
            wiring.serves(tower, label_key(label))
            assert isinstance(tower, Top)
            wiring.writes(tower.head, wiring.outputs([label]))
