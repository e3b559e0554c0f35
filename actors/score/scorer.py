"""A scorer: it owns some GPUs or CPU cores, and needs no peer. On a cluster it is a Ray actor."""

from collections.abc import Iterator

import pyarrow as pa

from actors.cluster.actor import Actor
from actors.cluster.connection import Embedded
from actors.cluster.placement import Bundle, set_up_process
from trainer.checkpoint.reader import CheckpointReader
from trainer.data.config import DataConfig
from trainer.data.transforms.encoder import Encoder
from trainer.inference import feed
from trainer.inference.options import Options
from trainer.inference.placement import Placement
from trainer.inference.scorer import Scorer
from trainer.inference.shares import Share, pieces
from trainer.monitoring.meter import Report

THREADS = {"control": 1}


class ScorerActor(Actor):
    """Loads a checkpoint, and scores the shares that it is given."""

    def __init__(self, bundle: Bundle | None = None, embedded: Embedded | None = None) -> None:
        self._neighbours = bundle.neighbours if bundle else 1
        if bundle:
            set_up_process(bundle, embedded)

    def build(self, saved: CheckpointReader, options: Options) -> tuple[Placement, str | None]:
        """Return where the tables are, and any warning."""
        self._scorer = Scorer.here(saved, options, self._neighbours)
        return self._scorer.placement, self._scorer.dense.warning

    def predict(self, share: Share, encoder: Encoder) -> Iterator[pa.RecordBatch]:
        yield from feed.predict(self._scorer, encoder, pieces(share, encoder))

    def evaluate(self, share: Share, encoder: Encoder, data: DataConfig) -> Iterator[Report]:
        yield feed.evaluate(self._scorer, data, pieces(share, encoder))
