"""TorchRec's own DLRM, unchanged, on Shardline's tables.

shardline train movietweetings model.name=examples.torchrec_dlrm:TorchRecDlrm

As DLRM needs, all tables have one `dim`, there are dense columns, and no feature is a sequence.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.models.dlrm import DLRM

from shardline import Inputs, Shapes


class TorchRecDlrm(nn.Module):
    """Hands DLRM the `KeyedTensor` that its own `EmbeddingBagCollection` would have returned."""

    def __init__(
        self, shapes: Shapes, bottom: Sequence[int] = (64,), top: Sequence[int] = (256, 128)
    ) -> None:
        super().__init__()
        # DLRM reads only the features' names and widths from these.
        tables = [
            EmbeddingBagConfig(num_embeddings=1, embedding_dim=dim, name=f"t{n}", feature_names=[x])
            for n, (x, (dim,)) in enumerate(shapes.features.items())
        ]
        self.dlrm = DLRM(
            EmbeddingBagCollection(tables, device=torch.device("meta")),
            dense_in_features=shapes.dense,
            dense_arch_layer_sizes=[*bottom, tables[0].embedding_dim],
            over_arch_layer_sizes=[*top, shapes.outputs],
        )
        self.dlrm.sparse_arch.embedding_bag_collection = nn.Identity()

    def forward(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.dlrm(inputs.dense, inputs.keyed_tensor)
        return logits
