"""Groups of files: what they hold, what is set aside, and their replay."""

import gzip
import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

from tests.support.following import arrive
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.discovery.finding import find_data
from trainer.data.following import intake as intake_module
from trainer.data.following.checking import Checker
from trainer.data.following.first_files import from_first_files
from trainer.data.following.intake import Intake
from trainer.data.following.journal import Journal
from trainer.data.jobs import run_here
from trainer.data.transforms.encoder import Encoder
from trainer.io import outage
from trainer.io.folder import Folder
from trainer.io.lock import locked

BATCH = 10


def numbered(start, stop):
    return pa.table({"label": [n % 2 for n in range(start, stop)], "id": range(start, stop)})


def as_parquet(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return sink.getvalue().to_pybytes()


def spec_for(inbox, **data):
    tree = {
        "data": {"train": str(inbox), "label": "label", "follow": {"poll_seconds": 0.01}} | data,
        "tables": {"id": {"rows": 100_000, "dim": 4, "ids": "direct"}},
        "features": {"id": {"table": "id"}},
        "train": {"batch_size": BATCH},
    }
    return Config.model_validate(tree).data_spec


class Run:
    """Opens an intake at any step, as a start or a resume does."""

    def __init__(self, folder, lock):
        self.inbox, self.cache = folder / "inbox", folder / "cache"
        self.spec = spec_for(self.inbox)
        self.journal = Journal(folder / "run", lock)
        self.warnings = []

    def at(self, step):
        checker = Checker(self.spec, (), {}, str(self.cache))
        return Intake(checker, self.journal, step, (), run_here, self.warnings.append)

    def groups(self, intake):
        """Take groups until the data runs out. Return each one's steps and ids."""
        found = []
        while True:
            intake.prepare()
            if group := intake.take():
                samples = group.dataset.read(Encoder.of(self.spec), 0, group.dataset.rows)
                ids = [n for rows in samples for n in rows["bags0"].flatten().to_pylist()]
                found.append((group.first_step, group.last_step, ids))
            elif intake.has_run_out:
                return found


@contextmanager
def run_in(folder):
    with locked(folder / "run") as lock:
        yield Run(folder, lock)


@pytest.fixture
def run(tmp_path):
    with run_in(Folder(tmp_path)) as run:
        run.inbox = Path(str(run.inbox))
        yield run


@pytest.fixture
def backlog(run):
    """Five files of 13 rows, of which a group holds two."""
    with patch.object(intake_module, "MAX_GROUP_FILES", 2):
        yield [arrive(run.inbox / f"{n}.parquet", numbered(13 * n, 13 * n + 13)) for n in range(5)]


BACKLOG_GROUPS = [(0, 2, [*range(20)]), (2, 5, [*range(20, 50)]), (5, 7, [*range(50, 65)])]


def test_backlog_comes_in_groups_and_only_its_last_batch_is_short(run, backlog):
    assert run.groups(run.at(0)) == BACKLOG_GROUPS
    assert run.journal.groups()[-1].taken_files == 5
    run.at(7).prepare()
    assert run.cache.names() == []


def test_group_is_bounded_by_its_bytes(run):
    paths = [arrive(run.inbox / f"{n}.parquet", numbered(0, BATCH)) for n in range(3)]
    run.spec = spec_for(run.inbox, follow={"group_gb": 2.5e-9 * Path(paths[0]).stat().st_size})
    assert [last for _, last, _ in run.groups(run.at(0))] == [2, 3]


@pytest.mark.parametrize("step", range(8))
def test_resume_replays_the_recorded_groups_before_it_takes_new_files(run, backlog, step):
    first = run.at(0)
    run.groups(first)
    first.release(step)
    for path in (run.journal.folder.read("deletable.txt")).tobytes().decode().split():
        Path(path).unlink()
    assert sum(not Path(x).exists() for x in backlog) == [0, 0, 0, 1, 1, 1, 3, 5][step]
    arrive(run.inbox / "0a.parquet", numbered(65, 68))
    replayed = [group for group in BACKLOG_GROUPS if group[1] > step]
    assert run.groups(run.at(step)) == [*replayed, (7, 8, [65, 66, 67])]


def test_deletable_files_are_listed_anew_though_the_fallback_has_not_moved(run, backlog):
    intake = run.at(0)
    run.groups(intake)
    with patch.object(intake_module, "MAX_DELETABLE", 3):
        for _ in range(2):
            intake.prepare()
            intake.release(7)
            for path in bytes(run.journal.folder.read("deletable.txt")).decode().split():
                Path(path).unlink()
    assert not any(Path(path).exists() for path in backlog)


def test_rows_that_a_group_left_over_survive_a_resume_at_its_end(run, backlog):
    first = run.at(0)
    first.prepare()
    first.release(first.take().last_step)
    assert run.groups(run.at(2)) == BACKLOG_GROUPS[1:]


def test_replay_names_a_file_that_is_missing_or_changed_and_takes_a_copy(run, backlog):
    run.groups(run.at(0))
    last = Path(backlog[-1])
    last.unlink()
    with pytest.raises(UserError, match=r"4\.parquet is missing, .* again, after step 5\. Put it"):
        run.groups(run.at(0))
    for other in (numbered(53, 66), numbered(0, 99)):
        arrive(last, other)
        with pytest.raises(UserError, match=r"4\.parquet has changed"):
            run.groups(run.at(6))
    arrive(last, numbered(52, 65))
    assert run.groups(run.at(6)) == BACKLOG_GROUPS[2:]


def test_record_with_a_gap_is_refused(run, backlog):
    run.groups(run.at(0))
    run.journal.remove(run.journal.groups()[1].name)
    with pytest.raises(UserError, match="has no group with step 3, so the run cannot tell"):
        run.at(1)
    with pytest.raises(UserError, match="has no group with step 8"):
        run.at(9)


def test_every_format_is_taken_into_one_group(run):
    def lines(start, form):
        return "".join(
            form.format(**row) for row in numbered(start, start + 3).to_pylist()
        ).encode()

    arrive(run.inbox / "a.parquet", numbered(0, 3))
    arrive(run.inbox / "b.csv", b"label,id\n" + lines(3, "{label},{id}\n"))
    arrive(run.inbox / "c.tsv.gz", gzip.compress(b"ID\tLabel\n" + lines(6, "{id}\t{label}\n")))
    arrive(run.inbox / "d.jsonl", lines(9, '{{"label": {label}, "id": {id}}}\n'))
    orc.write_table(numbered(12, 15), run.inbox / "e.orc")
    feather.write_feather(numbered(15, 18), run.inbox / "f.arrow")
    arrive(run.inbox / "g/label=1/0.parquet", pa.table({"id": [18]}))
    arrive(run.inbox / "h.csv", b"")
    arrive(run.inbox / "i.parquet", numbered(0, 0))
    assert run.groups(run.at(0)) == [(0, 2, [*range(19)])]
    assert run.warnings == []


def test_bad_files_are_set_aside_whole_and_once_until_they_are_mended(run):
    deep = pa.concat_tables([numbered(0, 40_000), pa.table({"label": [0], "id": [-5]})])
    damaged = bytearray(as_parquet(numbered(0, 500)))
    damaged[20:400] = bytes(380)
    texts = pa.BufferOutputStream()
    feather.write_feather(
        pa.table({"label": [1, 1], "id": ["11111", "222"]}), texts, "uncompressed"
    )
    offsets = bytes([5, 0, 0, 0, 8, 0, 0, 0])
    bad = {
        "b.arrow": texts.getvalue().to_pybytes().replace(offsets, b"\0\0\0\x7f" + offsets[4:]),
        "b.parquet": b"no Parquet at all",
        "c.parquet": pa.table({"label": [1], "other": [2]}),
        "d.parquet": as_parquet(deep, row_group_size=10_000, write_statistics=False),
        "e.parquet": bytes(damaged),
        "f.csv": b"label,id\n1,2\nmaybe,3\n",
        "g.csv.gz": gzip.compress(b"label,id\n" + b"1,2\n" * 999)[:-20],
        "h.jsonl": b'{"label": 1, "id": 2}\n{"label": 1, "id"\n',
    }
    for name, content in (bad | {"a.parquet": numbered(0, 4), "z.parquet": numbered(4, 8)}).items():
        arrive(run.inbox / name, content)
    assert run.groups(run.at(0)) == [(0, 1, [*range(8)])]
    assert [name in text for name, text in zip(bad, run.warnings, strict=True)] == [True] * len(bad)
    arrive(run.inbox / "c.parquet", numbered(8, 9))
    resumed = run.at(1)
    assert run.groups(resumed) == [(1, 2, [8])]
    assert resumed.status().counts["bad_files"] == len(run.warnings) == len(bad)
    assert len(json.loads(bytes(run.journal.folder.read("state.json")))["alerts"]) == len(bad)
    resumed.prepare()
    assert run.cache.names() == []


def test_parquet_without_a_footer_is_waited_for_and_holds_up_no_other(run):
    whole = as_parquet(numbered(0, 5))
    slow = Path(arrive(run.inbox / "a.parquet", whole[:-30]))
    arrive(run.inbox / "b.parquet", numbered(5, 7))
    intake = run.at(0)
    assert run.groups(intake) == [(0, 1, [5, 6])]
    assert intake.status().counts["waiting_files"] == 1
    with slow.open("ab") as file:
        file.write(whole[-30:])
    assert run.groups(intake) == [(1, 2, [*range(5)])]
    assert run.warnings == []
    arrive(run.inbox / "c.parquet", whole[:-30])
    with patch.object(intake_module, "UNFINISHED_SECONDS", 0):
        assert run.groups(intake) == []
    assert "c.parquet has no Parquet footer" in run.warnings[0]


def test_outage_sets_no_file_aside_and_the_record_may_be_in_the_store(remote, proxy):
    with run_in(remote) as run, patch.object(intake_module, "RETRY_SECONDS", 0):
        run.inbox.write("day=1/a.parquet", as_parquet(numbered(0, 12)))
        run.inbox.write("day=1/b.csv", b"label,id\n0,12\n")
        intake = run.at(0)
        proxy.before = lambda request: (
            "a.parquet" in request.path and request.method == "GET" and 503
        )
        with patch.object(outage, "_ending") as ending:  # which ends the retries at once
            ending.wait.return_value = True
            intake.prepare()
            intake.prepare()
        assert "It is tried again" in run.warnings[0]
        proxy.reset()
        expected = [(0, 2, [*range(13)])]
        assert run.groups(intake) == run.groups(run.at(1)) == expected
        assert intake.status().counts["bad_files"] == 0


def test_table_in_the_store_is_read_and_a_file_that_was_vacuumed_is_given_up(remote):
    deltalake = pytest.importorskip("deltalake")

    def append(table, **options):
        storage = {"allow_http": "true"}
        deltalake.write_deltalake(
            str(run.inbox), table, mode="append", storage_options=storage, **options
        )

    with run_in(remote) as run:
        append(pa.table({"label": [1], "id": [0]}), partition_by=["label"])
        intake = run.at(0)
        append(pa.table({"label": [0], "id": [1]}))
        assert run.groups(intake) == [(0, 1, [0, 1])]
        before = run.inbox.sizes().keys()
        append(pa.table({"label": [0], "id": [2]}))
        (lost,) = (name for name in run.inbox.sizes().keys() - before if name.endswith("parquet"))
        run.inbox.remove(lost)
        append(pa.table({"label": [0], "id": [3]}))
        with patch.object(intake_module, "UNFINISHED_SECONDS", 0):
            assert run.groups(run.at(1)) == [(1, 2, [3])]
        assert lost in run.warnings[0]


def first_files(inbox, **data):
    spec = spec_for(inbox, **data)
    found = from_first_files(spec, (), lambda files: find_data(spec, print, train=files), print)
    return [Path(file.path).name for file in found.files["train"]]


def test_bad_first_files_are_passed_over_unless_all_are_bad(tmp_path):
    arrive(tmp_path / "a.parquet", pa.table({"label": [7], "id": [1]}))
    arrive(tmp_path / "b.parquet", b"no Parquet at all")
    arrive(tmp_path / "c.parquet", numbered(0, 5))
    assert first_files(tmp_path) == ["c.parquet"]
    with pytest.raises(UserError, match="no column 'lable'"):
        first_files(tmp_path, label="lable")


def test_new_run_waits_for_a_first_file_that_is_sound(tmp_path):
    coming = iter([("a.parquet", b"no Parquet at all"), ("b.parquet", numbered(0, 5))])

    def deliver(_):
        name, content = next(coming)
        arrive(tmp_path / name, content)

    with patch("time.sleep", deliver):
        assert first_files(tmp_path) == ["b.parquet"]
