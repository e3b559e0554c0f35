import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.dataset import Dataset
from trainer.data.discovery.listing import Listed
from trainer.data.loader.decoder import Decoder
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler, spread_permutation
from trainer.data.loader.windows import WindowShape
from trainer.data.records.collation import Collator
from trainer.data.sources import parquet
from trainer.data.transforms.encoder import Encoder

ROWS = 103
ENCODER = Encoder(
    ("label",),
    ("row",),
    (("ids", FeatureConfig(table="t"), TableConfig(rows=ROWS, dim=4, ids="direct")),),
)
COLLATOR = Collator(ENCODER.layout, None, pinned=False)


def numbered(folder, cuts, group_rows, bad_row=None):
    """Row r holds the number r, and a bag of r % 3 copies of it. Each row group is a block."""
    rows = range(ROWS)
    labels = [7 if r == bad_row else r % 2 for r in rows]
    table = pa.table({"label": labels, "row": rows, "ids": [[r] * (r % 3) for r in rows]})
    paths = [str(folder / f"{start}.parquet") for start in cuts]
    for path, start, stop in zip(paths, cuts, [*cuts[1:], ROWS], strict=True):
        pq.write_table(table[start:stop], path, row_group_size=group_rows)
    with patch.object(parquet, "MIN_BLOCK_ROWS", 1):
        return Dataset([parquet.inspect(Listed(path, True), ENCODER) for path in paths])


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


def loaders_of(dataset, sampler, workers=1, decoders=1, **options):
    """Return each worker's loader. They share the decoders, and get their records as bytes."""
    shared = [Decoder(dataset, sampler, ENCODER, 30, decoders) for _ in range(decoders)]

    def fetch(part, first_window):
        decoder = shared[sampler.owner(part, decoders)]
        return pickle.loads(pickle.dumps(decoder.part(part, first_window)))

    return [
        DataLoader(sampler, fetch, COLLATOR, rank=rank, workers=workers, **options)
        for rank in range(workers)
    ]


def global_batches(dataset, sampler, start, stop, **options):
    loaders = loaders_of(dataset, sampler, **options)
    for loader in loaders:
        loader.load_state_dict({"step": start})
    steps = zip(*(islice(loader.batches(), stop - start) for loader in loaders), strict=True)
    return [[row for batch in step for row in rows_in(batch)] for step in steps]


@given(
    st.tuples(st.integers(5, 130), st.integers(1, 20), st.integers(1, 4)),
    st.none() | st.integers(0, 9),
    st.integers(1, 7),
    st.integers(1, 3),
    st.integers(0, 50),
    st.sampled_from([(), (0,)]),
)
def test_batches_are_the_same_for_any_workers_decoders_and_start(
    pieces, shape, seed, workers, decoders, start, balanced
):
    sampler = Sampler(pieces.blocks(), *shape, seed, balanced)
    steps = 2 * sampler.batches
    expected = global_batches(pieces, sampler, 0, steps)
    found = global_batches(
        pieces, sampler, start % steps, steps, workers=workers, decoders=decoders
    )
    assert found == expected[start % steps :]
    for epoch in (expected[: sampler.batches], expected[sampler.batches :]):
        assert sorted(row for batch in epoch for row in batch) == list(range(ROWS))
        assert all(len(batch) == sampler.batch_size for batch in epoch[:-1])


@pytest.mark.parametrize("threads", [1, 16])
def test_the_number_of_threads_changes_no_batch(pieces, threads):
    sampler = Sampler(pieces.blocks(), 20, 4, 2, 0)
    expected = global_batches(pieces, sampler, 0, 12)
    with patch("torch.get_num_threads", return_value=threads):
        assert global_batches(pieces, sampler, 0, 12) == expected


def test_data_that_fits_a_window_has_one_order_however_it_lies_in_files(whole, pieces):
    shape = WindowShape(batch_size=20, record_bytes=30, columns=3)
    first, second = (
        global_batches(x, Sampler.of(x, shape, 0, in_order=False), 0, 12) for x in (whole, pieces)
    )
    assert first == second


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("taken", [0, 4, 6, 9])
def test_a_loader_with_anothers_state_goes_on_with_its_next_batch(pieces, in_memory, taken):
    sampler = Sampler(pieces.blocks(), 20, 4, 2, 0)
    (first,), (second,) = (loaders_of(pieces, sampler, in_memory=in_memory) for _ in range(2))
    batches = first.batches()
    list(islice(batches, taken))
    assert first.state_dict() == {"step": taken}  # though threads have read further
    second.load_state_dict(first.state_dict())
    expected = list(map(rows_in, islice(batches, 8)))
    assert list(map(rows_in, islice(second.batches(), 8))) == expected
    assert (expected[0] == expected[first.epoch_steps]) == in_memory


def test_each_epoch_and_seed_shuffles_anew(pieces):
    first, second = global_batches(pieces, Sampler(pieces.blocks(), ROWS, 2, 1, 0), 0, 2)
    (reseeded,) = global_batches(pieces, Sampler(pieces.blocks(), ROWS, 2, 1, 1), 0, 1)
    for other in (second, reseeded, range(ROWS)):
        assert np.mean(np.equal(first, other)) < 0.1


def test_without_shuffling_batches_follow_the_files(pieces):
    with patch("trainer.data.loader.windows.WINDOW_ROWS", 50):
        sampler = Sampler.of(pieces, WindowShape(25, 30, 3), None, in_order=True)
    assert sampler.windows == 3
    batches = global_batches(pieces, sampler, 0, 5, workers=3)
    assert batches == [list(range(start, min(start + 25, ROWS))) for start in range(0, ROWS, 25)]


def test_the_order_is_the_one_that_checkpoints_of_its_version_have(pieces):
    sampler = Sampler(pieces.blocks(), 8, 3, 2, 5)
    assert global_batches(pieces, sampler, 14, 15) == [[28, 68, 70, 69, 25, 19, 23, 24]]


def test_any_stretch_of_the_blocks_order_is_spread_over_the_data():
    order = spread_permutation(4096, 0, 1)
    assert sorted(order) == list(range(4096))
    for stretch in order.reshape(-1, 64):
        assert sorted(stretch // 64) == list(range(64))
    assert np.mean(order == spread_permutation(4096, 0, 2)) < 0.01


class Counting(Dataset):
    def __init__(self, sources):
        super().__init__(sources)
        self.ranges = []

    def between(self, start, stop):
        self.ranges.append(range(start, stop))
        return super().between(start, stop)


@pytest.mark.parametrize(("workers", "streams"), [(1, 4), (3, 4), (7, 2), (2, 1)])
def test_an_epoch_decodes_each_row_once_at_any_number_of_workers(pieces, workers, streams):
    dataset = Counting(pieces.sources)
    sampler = Sampler(dataset.blocks(), 14, streams, 1, 0)
    loaders = loaders_of(dataset, sampler, workers, decoders=workers)
    steps = list(zip(*(loader.epoch(0) for loader in loaders), strict=True))
    assert len(steps) == 8
    assert sorted(row for rows in dataset.ranges for row in rows) == list(range(ROWS))


def test_a_resume_reads_nothing_before_its_window(pieces):
    dataset = Counting(pieces.sources)
    (loader,) = loaders_of(dataset, Sampler(dataset.blocks(), 8, 4, 2, 0))
    assert sum(len(rows_in(batch)) for batch in loader.epoch(0, first_batch=11)) == ROWS - 88
    assert sum(map(len, dataset.ranges)) == ROWS - 80


def test_a_worker_decodes_most_of_its_own_slice():
    sampler = Sampler(np.arange(0, 10**9 + 1, 10**5), 2**19, 512, 8, 0)
    parts = sampler.parts(7, range(8192 * 9, 8192 * 10))
    own = [part for part in parts if sampler.owner(part, 64) == 9]
    assert sum(part.stop - part.start for part in own) > 7 * 8192
    assert sum(part.stop - part.start for part in parts) == 8 * 8192


def test_a_new_decoder_gives_any_part_in_any_order_and_again(pieces):
    sampler = Sampler(pieces.blocks(), 8, 3, 1, 0)
    parts = [part for window in range(30) for part in sampler.parts(window, range(8))]
    in_turn = Decoder(pieces, sampler, ENCODER, 30)
    expected = {part: in_turn.part(part, 0).copied() for part in parts}
    asked = [parts[n] for n in np.random.default_rng(0).integers(len(parts), size=60)]
    decoder = Decoder(pieces, sampler, ENCODER, 30)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda part: decoder.part(part, 0).copied(), asked))
    assert found == [expected[part] for part in asked]


def test_a_bad_value_is_raised_after_the_batches_of_earlier_windows(tmp_path):
    dataset = numbered(tmp_path, [0, 40, 60], 20, bad_row=65)
    (loader,) = loaders_of(dataset, Sampler(np.array([0, ROWS]), 10, 1, 2, None))
    batches = loader.epoch(0)
    assert len(list(islice(batches, 6))) == 6
    with pytest.raises(UserError, match=r"60\.parquet, row 6, column 'label'"):
        next(batches)


@pytest.mark.parametrize("record_bytes", [40, 1000, 4100, 400_000])
@pytest.mark.parametrize("workers", [1, 8, 512])
def test_a_workers_memory_is_bounded_in_bytes_or_by_a_few_batches(record_bytes, workers):
    shape = WindowShape(8192 * workers, record_bytes, columns=300)
    memory = partial(shape.memory, workers, is_remote=False, in_order=False)
    batches = 8192 * record_bytes
    assert memory(None) == memory(10**10) < 7.5e9 + 50 * batches
    assert memory(100) < 1e6 + 170 * batches
