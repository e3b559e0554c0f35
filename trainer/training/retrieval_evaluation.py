"""Evaluates a retrieval model: each worker encodes a slice of the items, and then its queries."""

from collections.abc import Callable, Iterator
from itertools import islice

from torch import Tensor

from trainer.config import Config
from trainer.data.batch import Batch
from trainer.data.loader.loader import DataLoader
from trainer.data.transforms.encoder import Encoder
from trainer.models.towers import Tower
from trainer.runtime.comm import Communicator
from trainer.tasks.retrieval.evaluator import EvaluationQueries, RetrievalEvaluator
from trainer.tasks.retrieval.index import ItemIndex, collect_vectors
from trainer.tasks.retrieval.metrics import RetrievalMetricState

RANKED_ROWS = 2**15  # of the global batches that are ranked together, in one pass over the items
MOST_MERGED = 4  # batches, which without gradients take no more memory than one does in training
DEVICE_BYTES = 2**28  # more items' vectors than this stay on the host, as no plan has room for them

Forwarded = tuple[Batch, Tensor]  # a batch, with its logits or vectors on the host
# Runs so many batches through a tower. It yields fewer if the run is told to stop, but as many on
# every worker.
Encode = Callable[[Tower, Iterator[Batch], int], Iterator[Forwarded]]


def evaluate_retrieval(
    config: Config, loader: DataLoader, comm: Communicator, encode: Encode, merges: bool
) -> RetrievalMetricState:
    """Return the state of this worker's rows of the loader's split. All workers call it.

    If it `merges`, queries also fill the rows that are the negatives' in training.
    """
    negatives = loader.negatives
    assert negatives and config.retrieval
    catalogue = negatives.catalogue
    own = negatives.own_items
    count, items = negatives.catalogue_batches()
    parts = (encoded[: batch.real] for batch, encoded in encode("item", items, count))
    vectors = collect_vectors(parts, len(own))
    if vectors.nbytes <= DEVICE_BYTES:
        vectors = vectors.to(comm.device)
    index = ItemIndex(vectors, own.start, len(catalogue), comm)
    cutoffs = config.retrieval.task.top
    grouped = bool(config.data.group)
    evaluator = RetrievalEvaluator(
        catalogue.keys, catalogue.popularity, index, cutoffs, grouped=grouped
    )

    encoder = Encoder.of(config.data_spec)
    target = encoder.index_of("target")
    seen = encoder.index_of("seen")
    assert target is not None

    def queries_of(batch: Batch, encoded: Tensor) -> EvaluationQueries:
        bags = batch.bags(target), None if seen is None else batch.bags(seen)
        return EvaluationQueries.of(
            encoded[: batch.real], *bags, batch.array("sample_weights"), batch.groups
        )

    # The pipeline drains before each ranking, as their collectives must not be in flight together.
    merged = min(negatives.room, MOST_MERGED) if merges else 1
    steps, batches = loader.merged_epoch(merged)
    at_once = max(RANKED_ROWS // (merged * config.train.batch_size), 1)
    states = []
    for first in range(0, steps, at_once):
        count = min(at_once, steps - first)
        chunks = [queries_of(*pair) for pair in encode("query", islice(batches, count), count)]
        states.append(evaluator.measure(chunks))
        states = [sum(states[1:], states[0])]
        if len(chunks) < count:
            break
    return states[0]
