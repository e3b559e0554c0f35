"""One scorer, which holds the whole model on its own GPUs or CPU cores and talks to no other."""

from collections.abc import Iterator

import pyarrow as pa

from actors.cluster.actor import Actor
from actors.cluster.connection import Embedded
from actors.cluster.placement import Bundle, set_up_process
from trainer.checkpoint.reader import CheckpointReader
from trainer.data.catalogue import Catalogue
from trainer.data.config import DataConfig
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.keyed.stats import IdCounts
from trainer.inference import feed, importance, retrieval
from trainer.inference.importance import Input
from trainer.inference.inputs.interleaving import Interleaving
from trainer.inference.inputs.shares import Share
from trainer.inference.items import Items
from trainer.inference.options import Options
from trainer.inference.scorer import Scorer
from trainer.inference.slices import Slicing
from trainer.monitoring.meter import Report
from trainer.planner.inference import Placement

THREADS = {"control": 1}  # beside the one that scores, a thread that always answers the driver
OUTPUT_ROWS = 2**16  # in each record batch of predictions
OUTPUT_ITEMS = 2**22  # in the lists of each, at most


class ScorerActor(Actor):
    """Loads a checkpoint, and scores the shares of the input that it is given.

    On a cluster it is a Ray actor. Without a `bundle`, it is a plain object in the driver.
    """

    def __init__(self, bundle: Bundle | None = None, embedded: Embedded | None = None) -> None:
        self._neighbours = bundle.neighbours if bundle else 1
        if bundle:
            set_up_process(bundle.node, bundle.neighbours, embedded)

    def build(
        self, saved: CheckpointReader, options: Options, catalogue: Catalogue | None
    ) -> tuple[Placement, str | None]:
        """Load the model, and compute the vectors of any `catalogue` that is to be searched.

        Return where the tables are, and any warning from the graph's capture.
        """
        self._scorer = Scorer.here(saved, options, self._neighbours)
        self._items = Items(self._scorer, catalogue) if catalogue else None
        return self._scorer.placement, self._scorer.dense.warning

    def predict(
        self, share: Share, encoder: Encoder, top: int = 1
    ) -> Iterator[pa.RecordBatch | IdCounts]:
        """Yield the share's scores or, given a catalogue, its lists of `top` items.

        If some tables are keyed, the counts of their ids follow.
        """
        files = Interleaving(share, encoder, top=top)
        samples = files.samples()
        counts = IdCounts()
        if self._items:
            results = retrieval.recommend(self._scorer, self._items, encoder, samples, top, counts)
        else:
            results = feed.predict(self._scorer, encoder, samples, counts)
        yield from rebatch(files.in_order(results), min(OUTPUT_ROWS, OUTPUT_ITEMS // top))
        if counts.ids:
            yield counts

    def evaluate(
        self, share: Share, encoder: Encoder, data: DataConfig, slicing: Slicing | None
    ) -> Iterator[feed.Evaluation]:
        """Yield the share's one result, so that the driver gathers it as it does predictions."""
        samples = Interleaving(share, encoder, is_ordered=False).samples()
        if self._items:
            yield retrieval.evaluate(self._scorer, self._items, data, encoder, samples, slicing)
        else:
            yield feed.evaluate(self._scorer, data, encoder, samples, slicing)

    def evaluate_shuffled(
        self, shuffled: Input | None, encoder: Encoder, data: DataConfig, sample: pa.RecordBatch
    ) -> Iterator[Report]:
        yield importance.evaluate(self._scorer, shuffled, data, encoder, sample)
