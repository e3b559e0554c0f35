"""DCN-v2 (Wang et al., 2021), stacked and with low-rank cross layers."""

from torch import Tensor, nn

from trainer.models.config import DcnV2Config
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import Top, bottom_mlp, concat_features, dims, wire_bottom
from trainer.models.wiring import Wiring
from trainer.ops.cross import can_fuse, cross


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
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(config.cross_layers)
        )
        self.top = Top([width, *config.top], shapes.outputs, config.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        crossed = first = concat_features(self.bottom(inputs.dense), inputs, self.names)
        if self.training and self.cross and can_fuse(first, self._rank):
            return self.top(self._fused(first), inputs.seeds)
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

    def _fused(self, first: Tensor) -> Tensor:
        """All cross layers by the fused kernels: x[0] -> the last x, both [batch, width]."""
        downs, ups, biases = zip(*(layer.parameters() for layer in self.cross), strict=True)
        rounded = ([weights.to(first.dtype) for weights in kind] for kind in (downs, ups))
        return cross(first, *rounded, list(biases))[-1]
