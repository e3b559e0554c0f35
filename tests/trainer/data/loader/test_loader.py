from itertools import islice
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.dataset import Dataset
from trainer.data.discovery.listing import Listed
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler, permutation
from trainer.data.sources import parquet
from trainer.data.transforms.encoder import Encoder

ROWS = 103
ENCODER = Encoder(
    ("label",),
    ("row",),
    (("ids", FeatureConfig(table="t"), TableConfig(rows=ROWS, dim=4, ids="direct")),),
)


def numbered(folder, cuts, group_rows):
    """Row r holds the number r, and a bag of r % 3 copies of it."""
    rows = range(ROWS)
    table = pa.table(
        {"label": [r % 2 for r in rows], "row": rows, "ids": [[r] * (r % 3) for r in rows]}
    )
    paths = [str(folder / f"{start}.parquet") for start in cuts]
    for path, start, stop in zip(paths, cuts, [*cuts[1:], ROWS], strict=True):
        pq.write_table(table[start:stop], path, row_group_size=group_rows)
    return Dataset(parquet.inspect(Listed(path, True), ENCODER) for path in paths)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("whole"), [0], ROWS)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("pieces"), [0, 1, 40], 9)


def rows_in(batch):
    """Return a batch's real rows, having checked that each sample is whole and padding is empty."""
    real = int(batch.real)
    rows = batch.dense[:real, 0].int().tolist()
    padding = [0] * (len(batch.labels) - real)
    assert batch.sample_weights.tolist() == [1] * real + padding
    assert batch.labels[:, 0].tolist() == [r % 2 for r in rows] + padding
    assert batch.lengths.tolist() == [[r % 3 for r in rows] + padding]
    assert batch.ids.tolist() == [r for r in rows for _ in range(r % 3)]
    assert batch.counts.tolist() == [len(batch.ids)]
    return rows


def global_batches(dataset, sampler, workers, start, stop):
    loaders = [
        DataLoader(dataset, sampler, ENCODER, None, rank=r, workers=workers) for r in range(workers)
    ]
    for loader in loaders:
        loader.load_state_dict({"step": start})
    steps = zip(*(islice(loader.batches(), stop - start) for loader in loaders), strict=True)
    return [[row for batch in step for row in rows_in(batch)] for step in steps]


@st.composite
def samplers(draw):
    batch_size = draw(st.integers(5, 130))
    streams, window = draw(st.integers(1, 5)), draw(st.integers(3, 60))
    return Sampler(ROWS, batch_size, streams, window, draw(st.none() | st.integers(0, 9)))


@given(samplers(), st.integers(1, 7), st.integers(0, 50), st.sampled_from([16, 2**20]))
def test_batches_are_the_same_for_any_workers_files_and_start(
    whole, pieces, sampler, workers, start, block_rows
):
    steps = 2 * sampler.batches
    with patch("trainer.data.loader.sampler.BLOCK_ROWS", block_rows):
        expected = global_batches(whole, sampler, 1, 0, steps)
        assert (
            global_batches(pieces, sampler, workers, start % steps, steps)
            == expected[start % steps :]
        )
    for epoch in (expected[: sampler.batches], expected[sampler.batches :]):
        assert sorted(row for batch in epoch for row in batch) == list(range(ROWS))
        assert all(len(batch) == sampler.batch_size for batch in epoch[:-1])


@pytest.mark.parametrize(("threads", "threaded"), [(4, False), (5, True)])
def test_spare_threads_decode_a_streams_columns_and_change_no_batch(pieces, threads, threaded):
    sampler = Sampler(ROWS, 20, 4, 9, 0)
    expected = global_batches(pieces, sampler, 1, 0, 12)
    with (
        patch("torch.get_num_threads", return_value=threads),
        patch.object(pieces, "read", wraps=pieces.read) as read,
    ):
        assert global_batches(pieces, sampler, 1, 0, 12) == expected
    assert {call.kwargs["threaded"] for call in read.call_args_list} == {threaded}


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("taken", [0, 4, 6, 9])
def test_a_loader_with_anothers_state_goes_on_with_its_next_batch(whole, in_memory, taken):
    first, second = (
        DataLoader(whole, Sampler(ROWS, 20, 4, 9, 0), ENCODER, None, in_memory=in_memory)
        for _ in range(2)
    )
    batches = first.batches()
    list(islice(batches, taken))
    assert first.state_dict() == {"step": taken}  # though threads have read further
    second.load_state_dict(first.state_dict())
    expected = list(map(rows_in, islice(batches, 8)))
    assert list(map(rows_in, islice(second.batches(), 8))) == expected
    assert (expected[0] == expected[first.epoch_steps]) == in_memory


def test_each_epoch_and_seed_shuffles_anew(whole):
    first, second = global_batches(whole, Sampler(ROWS, ROWS, 2, 60, 0), 1, 0, 2)
    (reseeded,) = global_batches(whole, Sampler(ROWS, ROWS, 2, 60, 1), 1, 0, 1)
    for other in (second, reseeded, range(ROWS)):
        assert np.mean(np.equal(first, other)) < 0.1


def test_without_shuffling_batches_follow_the_files(pieces):
    batches = global_batches(pieces, Sampler(ROWS, 50, 1, 7, None), 3, 0, 3)
    assert batches == [list(range(50)), list(range(50, 100)), [100, 101, 102]]


def test_the_shuffle_does_not_depend_on_numpys_generators():
    assert permutation(8, 0, 1).tolist() == [5, 2, 6, 1, 7, 4, 0, 3]


class Counting(Dataset):
    decoded = 0

    def read(self, encoder, start, stop, threaded):
        for piece in super().read(encoder, start, stop, threaded):
            self.decoded += len(piece)
            yield piece


def test_a_worker_decodes_only_its_streams_and_nothing_before_its_start(whole):
    dataset = Counting(whole.sources)
    loader = DataLoader(dataset, Sampler(ROWS, 8, 4, 4, 0), ENCODER, None, rank=1, workers=4)
    assert sum(len(rows_in(batch)) for batch in loader.epoch(0, first_batch=10)) == 6
    assert dataset.decoded == 6
