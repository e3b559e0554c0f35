"""Runs `prepare`, whose output folder appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launch.config.loader import load_config
from launch.prepare import settings
from launch.prepare.database import open_database
from launch.prepare.histories import MIN_EVENTS
from launch.prepare.labels import Labels
from launch.prepare.log import EventLog, SourceTables
from launch.prepare.request import PrepareRequest
from launch.prepare.samples import SampleWriter, write_file
from launch.prepare.starter import HEADER, ITEMS, config_text
from trainer.core.errors import UserError
from trainer.core.schema import MAX_BAG_LENGTH
from trainer.data.config import SPLITS
from trainer.io.folder import failure
from trainer.io.paths import absolute
from trainer.outputs.atomic import new_folder

CONFIG = "config.yaml"
FILES = {CONFIG, ITEMS, *(f"{split}.parquet" for split in SPLITS)}
NOTABLE_NEWCOMERS = 0.5  # of the held-out events


def prepare(request: PrepareRequest) -> list[str]:
    """Write the splits and their config. Return what to tell the user, line by line."""
    notes: list[str] = []
    sources = SourceTables.open(request, notes.append)
    events = sources.events
    labels = Labels(request.label, events.columns)
    for role in ("user", "item", "time"):
        if role in events.roles and events.roles[role].name in labels.names:
            raise UserError(f"--label: {events.roles[role].name!r} is the {role}, and no label.")
    inputs = [file.path for x in (events, *sources.attributes.values()) for file in x.files]
    output = absolute(request.output)
    with new_folder(output, request.overwrite, CONFIG, _files_of, "dataset", inputs) as folder:
        with (
            _scratch_folder(request.spill_dir, folder) as scratch,
            open_database(scratch, request.memory_gb) as database,
        ):
            log = EventLog(sources, database, notes.append)
            labels.check_types()
            samples = SampleWriter(log, request, labels, _max_length(request, log))
            samples.write(folder, database)
            _check_splits(request, samples)
            if request.task != "ranking":
                write_file(folder / ITEMS, log.catalogue())
            notes += _notes_on_order(request, samples) + _notes_on_cuts(samples)
            text, more = config_text(request, samples, labels, folder, notes)
        (folder / CONFIG).write_text(text, "utf-8")
        load_config(str(folder / CONFIG))  # a config that does not load is never put in place
    rows = ", ".join(f"{samples.counts.rows[split]:,} in {split}" for split in SPLITS)
    shown = request.output.rstrip("/")
    return [
        *notes,
        *more,
        f"{log.events:,} events of {log.users:,} users and {log.items:,} items give rows: {rows}.",
        f"Wrote {shown}. Check its config, and then run: shardline train {shown}/{CONFIG}",
    ]


def _files_of(config: bytes) -> set[str]:
    return FILES if config.startswith(HEADER.encode()) else set()


@contextmanager
def _scratch_folder(spill_dir: str | None, staging: Path) -> Iterator[Path]:
    """By default it is on the output's disk, as the temporary folder is often small, or in RAM."""
    if spill_dir and "://" in spill_dir:
        raise UserError("--spill-dir must be a folder on this machine.")
    parent = Path(absolute(spill_dir)) if spill_dir else staging
    try:
        parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="shardline-prepare-", dir=parent)
    except OSError as error:
        raise failure(f"--spill-dir: cannot write {parent}", error, UserError) from None
    with scratch as path:
        yield Path(path)


def _max_length(request: PrepareRequest, log: EventLog) -> int:
    if request.max_length:
        return request.max_length
    if request.task == "next_item":
        return settings.sequence_length(log.length_quantile(0.9))
    return settings.BAG_LENGTH


def _check_splits(request: PrepareRequest, samples: SampleWriter) -> None:
    """Refuse a log that leaves a split without rows, and say why it does."""
    counts = samples.counts
    empty = next((split for split in reversed(SPLITS) if not counts.rows[split]), None)
    if not empty:
        return
    if empty == "train" and counts.training_events:
        why = "no user has two training events" + " at different times" * bool(request.time)
        why += "" if request.splits_by_time else ", once their last two are held out"
        why += ". Check --user" + " and --time" * bool(request.time)
    elif request.splits_by_time:
        why = "the events have too few distinct times" if request.time else "the events are too few"
        why += ". Change the shares, or use --split last"
    else:
        why = f"no user has {MIN_EVENTS} events. Check --user, or use --split time"
    raise UserError(f"EVENTS: {empty}.parquet would be empty, as {why}.")


def _notes_on_order(request: PrepareRequest, samples: SampleWriter) -> list[str]:
    """Say what rests on the files' order: if it is not that of time, rows know their future."""
    if request.time:
        return []
    notes = ["With no --time, the files' order is taken as the order of the events."]
    counts = samples.counts
    share = counts.newcomers / (samples.log.events - counts.training_events)
    if share > NOTABLE_NEWCOMERS:
        notes.append(
            f"In {share:.0%} of the held-out events, the user has no training event. If the files "
            "are grouped by user, name their --time, or use --split last."
        )
    return notes


def _notes_on_cuts(samples: SampleWriter) -> list[str]:
    counts = samples.counts
    notes = []
    if counts.thinned:
        notes.append(
            f"{counts.thinned:,} held-out events get no row. Their users have seen so many items "
            "that only their latest events do."
        )
    if counts.shortened:
        notes.append(
            f"{counts.shortened:,} held-out rows have only their users' latest {MAX_BAG_LENGTH:,} "
            "items, the limit of a list."
        )
    return notes
