"""Permutation importance: how much the loss rises when one input is shuffled among the rows.

It is measured on a uniform sample of the whole input. That bounds the memory, lets a value move to
any row even in files that are sorted by it, and leaves nothing to depend on the scorers.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.hashing import GOLDEN, mix
from trainer.data.batch import Batch
from trainer.data.config import DataConfig
from trainer.data.reservoir import Reservoir
from trainer.data.transforms.encoder import Encoder
from trainer.inference import feed
from trainer.inference.scorer import Scorer
from trainer.monitoring.meter import Report


class Input(NamedTuple):
    """A dense column of a model, or a feature with any weights, times and actions."""

    name: str
    kind: Literal["feature", "dense"]


def check_suits(config: Config, key: str) -> None:
    """Refuse a model that has no loss in an evaluation. `key` is the flag or argument that asks."""
    if config.retrieval:
        raise UserError(
            f"{key}: it goes by the loss, which a retrieval model has only in training. To see "
            "what an input is worth, train without it."
        )


def trials(config: Config) -> list[Input | None]:
    """Return what to shuffle in each pass over the sample. The first pass shuffles nothing."""
    actions = {feature.actions for feature in config.features.values()}
    features = [Input(name, "feature") for name in config.features if name not in actions]
    return [None, *features, *(Input(name, "dense") for name in config.data.dense)]


def sampling(encoder: Encoder) -> Encoder:
    """Return the encoder of the sample, which has no groups, as it would tear them apart."""
    return replace(encoder, group=None, by=()).packing()


def draw(samples: feed.Samples, rows: int) -> pa.RecordBatch:
    """Return up to `rows` of the records, chosen and ordered at random by their positions alone."""
    reservoir = Reservoir(rows)
    position = 0
    for piece in samples:
        lots = mix(np.arange(position + 1, position + 1 + len(piece), dtype=np.uint64) * GOLDEN)
        reservoir.add(lots, piece)
        position += len(piece)
    return reservoir.sample()[1]


def evaluate(
    scorer: Scorer,
    shuffled: Input | None,
    data: DataConfig,
    encoder: Encoder,
    sample: pa.RecordBatch,
) -> Report:
    """Score the sample, with each row's `shuffled` input taken from the next, a random one."""
    batches = feed.batches(scorer, encoder, [sample])
    if shuffled:
        donors = feed.batches(scorer, encoder, [sample[1:], sample[:1]])
        batches = _mixed(batches, donors, shuffled, scorer.saved.config)
    meter = feed.new_meter(scorer, data)
    for batch, logits in feed.score(scorer, batches, meter.ids):
        meter.add(scorer.saved.manifest.step, batch, logits)
    return meter.report(scorer.saved.manifest.step).result()


def ranking(reports: Iterable[Report], config: Config, data: DataConfig) -> dict[str, Any]:
    """Given the report on each of the `trials`, return the inputs, the costliest first."""
    figures = []
    for report in reports:
        metrics = feed.checked_metrics(report, data)
        metrics.pop("unknown_share", None)
        figures.append({"loss": report.loss(data.loss_weights)} | metrics)
        rows = report.samples.rows  # the metrics count only those that have their label
    baseline = figures[0]
    inputs: list[dict[str, Any]] = [
        trial._asdict() | {"cost": _cost(own["loss"], baseline["loss"]), "metrics": own}
        for trial, own in zip(trials(config), figures, strict=True)
        if trial
    ]
    inputs.sort(key=lambda x: -(x["cost"] or 0))
    return {"rows": rows, "baseline": baseline, "ranking": inputs}


def _cost(loss: float | None, baseline: float | None) -> float | None:
    return None if loss is None or baseline is None else loss - baseline


def _mixed(
    batches: Iterable[Batch], donors: Iterable[Batch], shuffled: Input, config: Config
) -> Iterator[Batch]:
    for batch, donor in zip(batches, donors, strict=True):
        if shuffled.kind == "dense":
            columns = _dense_columns(config.data, shuffled.name)
            batch.array("dense")[:, columns] = donor.array("dense")[:, columns]
            yield batch
        else:
            weighted = [feature.is_weighted for feature in config.features.values()]
            weighted += [False] * (batch.layout.features - len(weighted))
            yield _with_bags_of(donor, batch, _lists_of(config, shuffled.name), weighted)


def _lists_of(config: Config, name: str) -> list[int]:
    """Return the indices among a batch's features of one, and of its times and actions."""
    owners = [*config.features, *config.input_schema.timed]
    return [n for n, owner in enumerate(owners) if owner in (name, config.features[name].actions)]


def _dense_columns(data: DataConfig, name: str) -> list[int]:
    """Return where a dense column lies in the model's input: its values, and any flag for gaps."""
    return [n for a, b, is_its in data.dense_sides([name]) if is_its for n in range(a, b)]


def _with_bags_of(donor: Batch, batch: Batch, moved: list[int], weighted: Sequence[bool]) -> Batch:
    """Return the batch with the donor's bags of some features. `weighted` goes by feature."""

    def spliced(name: str, has_values: Sequence[bool]) -> np.ndarray:
        own, donated = (
            np.split(x.array(name), (x.counts.numpy() * has_values).cumsum())
            for x in (batch, donor)
        )
        return np.concatenate([donated[n] if n in moved else x for n, x in enumerate(own)])

    arrays = {name: batch.array(name) for name in batch.layout.parts}
    arrays["lengths"][moved] = donor.array("lengths")[moved]
    arrays["ids"] = spliced("ids", [True] * len(weighted))
    if any(weighted):
        arrays["id_weights"] = spliced("id_weights", weighted)
    layout = batch.layout.with_room_for(len(arrays["ids"]), len(arrays.get("id_weights", ())))
    size = max(part.stop for part in layout.parts.values())
    counts = batch.counts.clone()
    counts[moved] = donor.counts[moved]
    buffer = torch.empty(size, dtype=torch.uint8, pin_memory=batch.buffer.is_pinned())
    mixed = Batch(buffer, layout, counts, batch.real, groups=None)
    for name, values in arrays.items():
        mixed.array(name)[...] = values
    return mixed
