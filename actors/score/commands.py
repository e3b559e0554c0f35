"""`predict`, `recommend` and `evaluate`: check the input, start scorers, and gather results."""

import json
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from actors.cluster.signals import Signals
from actors.score.items import read_items
from actors.score.scorer_group import Demand, Scorers, start_scorers
from actors.score.tables import breakdown
from actors.tracking.run_folder import lasting
from actors.tracking.terminal import Terminal
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import MissingColumnError, UserError
from trainer.core.formatting import printable, table_lines
from trainer.core.sections.tasks import SCORE_COLUMN
from trainer.data.discovery.listing import Note
from trainer.data.discovery.opening import check_rows, found_files
from trainer.data.discovery.side_files import without_copies
from trainer.data.discovery.survey import check_each, heads
from trainer.data.loader.prefetch import prefetch_chain, samples_of
from trainer.data.sources.options import ReadOptions, format_by_name
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.parts import SplitError
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.keyed.stats import IdCounts
from trainer.inference import importance
from trainer.inference.feed import Evaluation
from trainer.inference.inputs.columns import check_kept, keeping, list_fields, output_schema
from trainer.inference.inputs.reading import (
    for_evaluation,
    for_prediction,
    for_recommendation,
    read_options,
    separators_of,
)
from trainer.inference.slices import slicing_by
from trainer.outputs.atomic import new_file
from trainer.tasks.build import build_task

PROGRESS_SECONDS = 10

T = TypeVar("T")


@dataclass(frozen=True)
class ScoringJob:
    """The arguments that `predict`, `recommend` and `evaluate` have in common."""

    run: str  # a run's folder, or one of its checkpoints
    data: list[str]  # files, folders and globs
    reading: ReadOptions  # only what the user gave; the rest is as in the run
    separator: str | None  # of lists in text, if it is not the run's
    demand: Demand


class Destination(NamedTuple):
    """The file that `predict` or `recommend` writes."""

    output: str
    keep: Sequence[str]  # the input's columns that it has too
    overwrite: bool

    @classmethod
    def of(cls, output: str, keep: Sequence[str], overwrite: bool) -> Self:
        if output.endswith("/") or format_by_name(output) not in ("parquet", None):
            raise UserError(
                f"--output: the results are one Parquet file, which {output} does not name."
            )
        return cls(lasting(output), keep, overwrite)


def predict(job: ScoringJob, output: str, keep: Sequence[str], overwrite: bool) -> None:
    """Write one Parquet file with the columns to `keep` and the scores, in the input's order."""
    destination = Destination.of(output, keep, overwrite)
    saved = CheckpointReader.open(lasting(job.run))
    _write(job, saved, for_prediction(saved), build_task(saved.config).score_fields, destination)


def recommend(
    job: ScoringJob,
    output: str,
    keep: Sequence[str],
    overwrite: bool,
    top: int,
    include_seen: bool,
    items: list[str],
) -> None:
    """Like `predict`, with each row's `top` items and their scores as lists.

    They are chosen from the files, folders and globs in `items`, or else from the run's catalogue.
    """
    destination = Destination.of(output, keep, overwrite)
    saved = CheckpointReader.open(lasting(job.run))
    encoder = for_recommendation(saved, include_seen)
    catalogue, paths = read_items(saved, items, job.reading, Terminal())
    job = replace(job, demand=replace(job.demand, catalogue=catalogue))
    _write(job, saved, encoder, list_fields(catalogue.ids), destination, top, paths)


def _write(
    job: ScoringJob,
    saved: CheckpointReader,
    encoder: Encoder,
    results: Sequence[pa.Field],
    destination: Destination,
    top: int = 1,
    other_inputs: Sequence[str] = (),
) -> None:
    """Write the columns to keep and the scorers' `results`, for each row of the job's data."""
    output, keep, overwrite = destination
    terminal = Terminal()
    signals = Signals()
    # Scores are matched to the input by their order, so no row is skipped unasked.
    options = replace(read_options(saved, job.reading), skips_bad_rows=job.reading.skips_bad_rows)
    files, encoder = _checked_files(job, saved, encoder, options, terminal.say)
    check_kept(keep, results)
    encoder = keeping(encoder, keep, files)

    def write(scorers: Scorers) -> tuple[int, int, IdCounts]:
        """Return the number of rows and of NaN scores, and the counts of the ids."""
        ids = IdCounts()
        rows = 0
        nan_scores = 0
        reported_at = time.monotonic()
        with pq.ParquetWriter(temporary, output_schema(encoder, results)) as writer:
            for scores in scorers.in_order(scorers.shares, "predict", encoder, top):
                if isinstance(scores, IdCounts):
                    ids += scores
                    continue
                writer.write_batch(scores)
                rows += len(scores)
                if not job.demand.catalogue:  # a list with such scores is refused
                    nan_scores += pc.is_null(scores[SCORE_COLUMN], nan_is_null=True).true_count
                if time.monotonic() - reported_at > PROGRESS_SECONDS:
                    terminal.say(f"{rows:,} rows so far.")
                    reported_at = time.monotonic()
        return rows, nan_scores, ids

    inputs = [*(file.path for file in files), *other_inputs]
    with signals.handled(), new_file(output, overwrite, inputs) as temporary:
        terminal.say(f"Checkpoint: {saved}")
        rows, nan_scores, ids = _score(write, saved, job.demand, files, terminal, signals)
    if nan_scores:
        terminal.warn(f"{nan_scores:,} scores are NaN. Look for huge or infinite dense values.")
    terminal.unknown_ids(ids.unknown_shares())
    terminal.say(f"Wrote {rows:,} rows to {output}.")


def evaluate(
    job: ScoringJob,
    group: str | None,
    sample_weight: str | None,
    by: Sequence[str],
    importance_rows: int | None,
    as_json: bool,
) -> None:
    """Print the metrics, those of the slices `by` some columns, and the inputs' importance.

    For `group` and `sample_weight`, None is the run's column and "" none.
    """
    saved = CheckpointReader.open(lasting(job.run))
    notes = Terminal(stderr=True)
    signals = Signals()
    data, encoder = for_evaluation(saved, group, sample_weight)
    if importance_rows:
        importance.check_suits(saved.config, "--importance")
    slicing, encoder = slicing_by(by, "--by", saved, encoder)
    try:
        files, encoder = _checked_files(
            job, saved, encoder, read_options(saved, job.reading), notes.say
        )
    except MissingColumnError as error:
        flag = {"data.group": "--group", "data.sample_weight": "--sample-weight"}.get(error.key)
        remedy = f" To do without, add {flag} ''." if flag else ""
        raise UserError(f"{error}{remedy}") from None

    notes.say(f"Checkpoint: {saved}")
    demand = replace(job.demand, catalogue=saved.catalogue() if saved.config.retrieval else None)

    def measure(scorers: Scorers) -> dict[str, Any]:
        parts = scorers.in_order(scorers.shares, "evaluate", encoder, data, slicing)
        evaluation: Evaluation = reduce(operator.add, parts)
        if not evaluation.report.samples.rows:
            raise UserError("--data: the run's data.where leaves none of its rows.")
        metrics = evaluation.metrics(data)
        if importance_rows:
            plain = importance.sampling(encoder)
            pieces = prefetch_chain(file.pieces(plain, True) for file in files)
            sample = importance.draw(samples_of(pieces, threaded=True), importance_rows)
            trials = importance.trials(saved.config)
            notes.say(f"Shuffling each of {len(trials) - 1} inputs among {len(sample):,} rows.")
            reports = scorers.in_order(trials, "evaluate_shuffled", plain, data, sample)
            metrics["importance"] = importance.ranking(reports, saved.config, data)
        return metrics

    with signals.handled():
        metrics = _score(measure, saved, demand, files, notes, signals)
    if as_json:
        print(json.dumps({"step": saved.manifest.step} | metrics, indent=2, allow_nan=False))
        return
    terminal = Terminal()
    terminal.evaluation("Metrics", saved.manifest.step, metrics)
    for title, rows in breakdown(metrics):
        terminal.say("\n".join(["", printable(title), *(table_lines(rows) if rows else [])]))


def _score(
    work: Callable[[Scorers], T],
    saved: CheckpointReader,
    demand: Demand,
    files: Sequence[UserFile],
    terminal: Terminal,
    signals: Signals,
) -> T:
    """Do `work` with scorers, and again with whole files if text cannot be read in parts."""
    try:
        with start_scorers(saved, demand, files, terminal, signals, cuts_text=True) as scorers:
            return work(scorers)
    except SplitError as error:
        terminal.say(f"{error} cannot be read in parts. Starting again, with each file as a whole.")
    with start_scorers(saved, demand, files, terminal, signals, cuts_text=False) as scorers:
        return work(scorers)


def _checked_files(
    job: ScoringJob, saved: CheckpointReader, encoder: Encoder, options: ReadOptions, note: Note
) -> tuple[list[UserFile], Encoder]:
    """Return the job's checked files, and the encoder with their separators."""
    files = found_files(job.data, options, encoder, "--data", note)
    separators = separators_of(saved, job.separator)
    joined = separators.reader(encoder)
    encoder = separators.applied(encoder, heads(files, joined))
    check_each(files, joined, lambda head: separators.check(encoder, head, "Give --separator {}."))
    if options.skips_bad_rows:
        note("Rows with the wrong number of fields are skipped.")
    # An input with no rows has no metrics, but it can be predicted.
    files = check_rows(files, encoder, "--data", job.data if encoder.labels else None)
    if not all(file.outright for file in files):
        files = without_copies(files, encoder, "--data", note)
    return files, encoder
