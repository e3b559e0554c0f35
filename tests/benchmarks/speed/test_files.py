from collections import Counter
from itertools import islice

import pyarrow.parquet as pq

from benchmarks.data import files as written
from benchmarks.harness.batches import splits_of, training_loader
from benchmarks.speed.files import attempt
from benchmarks.stock.loader import batches_from
from benchmarks.workloads import FROM_FILES

WORKLOAD = FROM_FILES["everyday-files"].with_settings(["train.batch_size=16"])


def test_a_part_that_fails_is_printed_and_does_not_end_the_benchmark(capsys):
    def fail():
        raise SystemExit(3)

    attempt("dcn-files", "training", fail)
    attempt("dcn-files", "predict", lambda: "7")
    assert capsys.readouterr().out.splitlines() == [
        "`dcn-files` | training | FAILED: SystemExit(3) | 0",
        "`dcn-files` | predict | 7 | 0",
    ]


def test_files_that_repeat_rows_start_at_different_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(written, "DISTINCT_ROWS", 32)
    paths = written.write_files(WORKLOAD.config(), 128, tmp_path, file_rows=16)
    files = [pq.read_table(path)["I1"].to_pylist() for path in paths]
    assert len({values[0] for values in files}) == 8
    assert set(Counter(value for values in files for value in values).values()) == {4}


def test_the_peers_loader_hashes_ids_as_shardline_does(tmp_path):
    paths = written.write_files(WORKLOAD.config(), 16, tmp_path)
    config = WORKLOAD.reading(tmp_path).config()
    splits = splits_of(config, tmp_path / "cache")
    (ours,) = training_loader(splits).epoch(0)
    (theirs,) = islice(batches_from(config, paths, splits.scaling, pinned=False), 1)
    assert sorted(theirs.bags.values().tolist()) == sorted(ours.ids.tolist())
