"""SASRec (Kang and McAuley, 2018): a causal transformer that predicts each next item."""

from trainer.models.built_in.next_item import NextItem
from trainer.models.built_in.transformer import Block
from trainer.models.config import SasRecConfig
from trainer.models.interface import Shapes


class SasRec(NextItem):
    """Its blocks are `transformer`'s, in which no token sees a later one."""

    def __init__(self, shapes: Shapes, config: SasRecConfig) -> None:
        super().__init__(
            shapes, config, lambda width: Block(width, config.heads, config.dropout, causal=True)
        )
