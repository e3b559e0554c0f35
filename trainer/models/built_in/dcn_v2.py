"""DCN-v2 (Wang et al., 2021), stacked and with low-rank cross layers."""

from torch import Tensor, nn

from trainer.models.config import DcnV2Config
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import (
    AutocastLinear,
    Top,
    bottom_mlp,
    concat_features,
    dims,
    wire_bottom,
)
from trainer.models.wiring import Wiring
from trainer.ops.cross import can_fuse, cross
from trainer.ops.cross_cpu import cross_on_cpu


class DcnV2(nn.Module):
    """x[0] = [bottom(dense), embeddings];  x[l+1] = x[0] * (U V x[l] + b) + x[l];  then an MLP."""

    def __init__(self, shapes: Shapes, config: DcnV2Config) -> None:
        super().__init__()
        self.names = tuple(shapes.features)
        self.bottom, bottom_width = bottom_mlp(config, shapes)
        width = bottom_width + sum(dims(shapes))
        rank = config.cross_rank
        self._rank = rank
        self.cross = nn.ModuleList(
            nn.Sequential(AutocastLinear(width, rank, bias=False), AutocastLinear(rank, width))
            for _ in range(config.cross_layers)
        )
        self.top = Top([width, *config.top], shapes.outputs, config.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        crossed = first = concat_features(self.bottom(inputs.dense), inputs, self.names)
        if self.training and first.device.type == "cpu":
            crossed = cross_on_cpu(first, *self._cross_weights())
        elif self.training and can_fuse(first, self._rank):
            downs, ups, biases = self._cross_weights()
            rounded = ([weights.to(first.dtype) for weights in kind] for kind in (downs, ups))
            crossed = cross(first, *rounded, biases)[-1]
        else:
            for layer in self.cross:
                crossed = first * layer(crossed) + crossed
        return self.top(crossed, inputs.seeds)

    def wire(self, wiring: Wiring) -> None:
        x = wire_bottom(wiring, self.bottom) + wiring.features()
        for layer in self.cross:
            down, up = layer.children()
            wiring.reads(down, x)
            wiring.writes(up, x)
        self.top.wire(wiring, x)

    def _cross_weights(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return all layers' V [rank, width], their U [width, rank], and their b [width]."""
        downs, ups, biases = zip(*(layer.parameters() for layer in self.cross), strict=True)
        return list(downs), list(ups), list(biases)
