"""`Model`: a checkpoint that scores tables in the caller's process, without Ray."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.data.transforms.encoder import Encoder
from trainer.inference import feed, retrieval
from trainer.inference import importance as shuffling
from trainer.inference.inputs.columns import check_kept, keeping, list_fields, output_schema
from trainer.inference.inputs.frames import Frame, ItemFrame, column_list, results_for
from trainer.inference.inputs.reading import (
    for_evaluation,
    for_prediction,
    for_recommendation,
    separators_of,
)
from trainer.inference.items import Items, other_catalogue
from trainer.inference.memory_model import explain_gpus
from trainer.inference.options import DEFAULT_TOP, IMPORTANCE_ROWS, Options, checked_top
from trainer.inference.scorer import Scorer
from trainer.inference.slices import slicing_by
from trainer.tasks.build import build_task

if TYPE_CHECKING:
    from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

# Given an encoder and its samples, it yields their kept columns and their results.
_Answer = Callable[[Encoder, feed.Samples], Iterator[pa.RecordBatch]]


def load_checkpoint(location: str, options: Options) -> "Model":
    """Load a run's model, or one checkpoint, for `shardline.load`."""
    explain_gpus(options, "device", partial(warnings.warn, stacklevel=5))
    with _no_inference_mode():
        scorer = Scorer.here(CheckpointReader.open(location), options)
    if scorer.dense.warning:
        warnings.warn(scorer.dense.warning, stacklevel=3)
    return Model(scorer)


class Model:
    """A trained model, as `load` returns it. It is thread-safe, and serves one call at a time."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._task = build_task(scorer.saved.config)
        self._lock = threading.Lock()
        # A retrieval model's vectors, from the first call that needs them.
        self._own_items: Items | None = None
        self._other_items: Items | None = None  # the last that a caller has given
        _MODELS.add(self)

    @property
    def step(self) -> int:
        """The training step at which the checkpoint was saved."""
        return self._scorer.saved.manifest.step

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that the model predicts. `score` is the first one's."""
        return self._task.labels

    def predict(
        self, data: Any, keep: str | Iterable[str] | None = None, *, separator: str | None = None
    ) -> Any:
        """Return the columns to `keep` and the scores, with a row for each of the data's.

        A pandas DataFrame gives one with the same index. Anything else gives an Arrow table. In a
        dict, a single value stands for every row, and so does a list whose only entry is a list.
        """
        encoder = for_prediction(self._scorer.saved)
        answer = partial(feed.predict, self._scorer)
        return self._results(data, encoder, keep, separator, answer, self._task.score_fields)

    def recommend(
        self,
        data: Any,
        top: int = DEFAULT_TOP,
        keep: str | Iterable[str] | None = None,
        *,
        include_seen: bool = False,
        items: Any = None,
        separator: str | None = None,
    ) -> Any:
        """Return the columns to `keep`, and lists of each row's `top` `items` and their `scores`.

        `data` and the result are as in `predict`. `items` is a table to choose from in place of
        the run's catalogue, with a row for each item.
        """
        encoder = for_recommendation(self._scorer.saved, include_seen)
        top = checked_top(top)
        found = self._items(items)
        answer = partial(retrieval.recommend, self._scorer, found, top=top)
        fields = list_fields(found.catalogue.ids)
        return self._results(data, encoder, keep, separator, answer, fields)

    def evaluate(
        self,
        data: Any,
        *,
        group: str | None = None,
        sample_weight: str | None = None,
        separator: str | None = None,
        by: str | Iterable[str] | None = None,
        importance: bool | int = False,
    ) -> dict[str, Any]:
        """Return the metrics of labelled data, as a run's summary has them.

        `group` and `sample_weight` name columns. None is the run's column, and "" is no column.
        `by` and `importance` are `shardline evaluate`'s flags. A number is the latter's rows.
        """
        config, encoder = for_evaluation(self._scorer.saved, group, sample_weight)
        rows = IMPORTANCE_ROWS if importance is True else importance
        if rows and rows < 2:
            raise UserError("importance: give True, or a number of rows from 2 on.")
        scorer = self._scorer
        if rows:
            shuffling.check_suits(scorer.saved.config, "importance")
        slicing, encoder = slicing_by(column_list(by), "by", scorer.saved, encoder)
        frame = Frame.of(data, encoder, config.optional)
        encoder = self._with_separators(encoder, frame, separator)
        measure = partial(feed.evaluate, scorer)
        if scorer.saved.config.retrieval:
            measure = partial(retrieval.evaluate, scorer, self._items(None))
        with self._lock, _no_inference_mode():
            evaluation = measure(config, encoder, frame.samples(encoder), slicing)
            metrics = evaluation.metrics(config)
            if rows and evaluation.report.samples.rows:
                plain = shuffling.sampling(encoder)
                sample = shuffling.draw(frame.samples(plain), rows)
                trials = shuffling.trials(scorer.saved.config)
                reports = (shuffling.evaluate(scorer, x, config, plain, sample) for x in trials)
                metrics["importance"] = shuffling.ranking(reports, scorer.saved.config, config)
        return metrics

    def embedding_bag_collection(self) -> "EmbeddingBagCollection":
        """Return a copy of the hashed tables for TorchRec, whole and in fp32 on the CPU."""
        from trainer.export import torchrec_tables  # TorchRec is slow to import

        with _no_inference_mode():
            return torchrec_tables.embedding_bag_collection(self._scorer.saved)

    def keyed_jagged_tensor(
        self, data: Any, *, separator: str | None = None
    ) -> "KeyedJaggedTensor":
        """Return the data's ids as rows of those tables, which is the input of that collection."""
        from trainer.export import torchrec_tables

        config = self._scorer.saved.config
        encoder = for_prediction(self._scorer.saved)
        frame = Frame.of(data, encoder, config.data.optional)
        encoder = self._with_separators(encoder, frame, separator)
        batches = feed.batches(self._scorer, encoder, frame.samples(encoder))
        return torchrec_tables.keyed_jagged_tensor(config, batches)

    def _results(
        self,
        data: Any,
        encoder: Encoder,
        keep: str | Iterable[str] | None,
        separator: str | None,
        answer: _Answer,
        fields: Sequence[pa.Field],
    ) -> Any:
        """Return the columns to `keep` and the `answer`'s `fields`, as pandas if the data is."""
        names = column_list(keep)
        check_kept(names, fields)

        def table(kept: list[str]) -> pa.Table:
            optional = self._scorer.saved.config.data.optional
            frame = Frame.of(data, encoder.keeping(dict.fromkeys(kept, pa.null())), optional)
            reader = keeping(self._with_separators(encoder, frame, separator), kept, [frame])
            with self._lock, _no_inference_mode():
                results = list(answer(reader, frame.samples(reader)))
            return pa.Table.from_batches(results, output_schema(reader, fields))

        return results_for(data, names, table)

    def _items(self, given: Any) -> Items:
        """Return the items of a table, or else of the run's catalogue, with their vectors."""
        saved = self._scorer.saved
        with self._lock, _no_inference_mode():
            if given is None:
                self._own_items = self._own_items or Items(self._scorer, saved.catalogue())
                return self._own_items
            reader = for_prediction(saved).reading(saved.config.data_spec.item_columns)
            frame = ItemFrame.of(given, reader, ())
            if not len(frame.table):
                raise UserError("items: the table has no rows.")
            catalogue = other_catalogue(saved, [frame])
            if not (self._other_items and self._other_items.catalogue == catalogue):
                self._other_items = Items(self._scorer, catalogue)
            return self._other_items

    def _with_separators(self, encoder: Encoder, frame: Frame, separator: str | None) -> Encoder:
        """Return the encoder that splits this frame's lists, or refuse a wrong separator."""
        return frame.splitting(encoder, separators_of(self._scorer.saved, separator))


def _no_inference_mode() -> torch.inference_mode:
    """Leave any inference mode that the caller has switched on, as FBGEMM's kernels fail in it."""
    return torch.inference_mode(False)


def _after_fork() -> None:
    """Let the models score in a child, which has none of its parent's other threads."""
    for model in _MODELS:
        model._lock = threading.Lock()  # one of those threads may have held it


_MODELS = weakref.WeakSet[Model]()
os.register_at_fork(after_in_child=_after_fork)
