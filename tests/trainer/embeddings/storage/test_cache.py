"""A cache and its store, against a dictionary."""

from collections import deque
from itertools import islice
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bags import to, with_padding
from tests.support.runs import small_segments, trained_rows
from trainer.config import Config
from trainer.core.errors import RunError
from trainer.embeddings.plan import CachePlan, Shard
from trainer.embeddings.storage.disk.cache import DiskCache
from trainer.embeddings.storage.host import HostCache
from trainer.embeddings.storage.store import row_bytes
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.ops import swap
from trainer.ops.initializer import initial_rows
from trainer.ops.jagged import Bags
from trainer.ops.pooling import NO_KEY

ROWS, SEED, SCALE = 40, 3, 0.3


def cache_of(device, tier, optimizer, width, slots, host_rows=0, depth=1, rows=ROWS):
    """Two shards, of which the second starts at neither its table's first row nor column."""
    table = {"rows": 2 * rows, "dim": 4 + width, "init_scale": SCALE}
    config = Config.model_validate(
        {
            "run": {"seed": SEED},
            "data": {"train": "unused", "label": "label"},
            "tables": {"a": table, "b": table},
            "features": {"a": {"table": "a"}, "b": {"table": "b"}},
            "optimizer": {"sparse": {"name": optimizer}},
        }
    )
    shards = (
        Shard("a", 0, range(rows), range(width)),
        Shard("b", 0, range(rows, 2 * rows), range(4, 4 + width)),
    )
    plan = CachePlan(tier, shards, slots, 0, host_rows)
    make_cache = DiskCache if tier == "disk" else HostCache
    with small_segments():
        return make_cache(config.embedding_spec, plan, shards, depth, device, torch.float32), shards


def bags_of(first, second, device, padding):
    ids = torch.tensor([*first, *second], dtype=torch.int64)
    return to(device, Bags(with_padding(ids, padding), torch.tensor([0, len(first), len(ids)])))


def look_ahead(cache, first, second, training, device, padding=1, reads_late=False):
    """Return a function that swaps the batch in, and returns its slots and the swap's counts."""
    bags = bags_of(first, second, device, padding)
    if isinstance(cache, HostCache):
        cache.make_room(len(bags.ids))
    slots, moves = cache.assign(bags, training)
    if isinstance(cache, DiskCache):
        found = cache.find(moves)
        bytes_read = None if reads_late else cache.store.read_ahead(found)

    def swap():
        if isinstance(cache, HostCache):
            return slots.ids[:-padding].tolist(), cache.swap(moves).tolist()
        fetched = cache.store.fetch(
            found, cache.store.read_ahead(found) if reads_late else bytes_read
        )
        counts = cache.swap(moves, fetched).tolist()  # which waits for the device
        cache.store.write_back(fetched)
        return slots.ids[:-padding].tolist(), counts

    return swap


def bring_in(*arguments):
    return look_ahead(*arguments)()


def check_against_a_dictionary(device, examples, optimizers):
    bag = st.lists(st.integers(0, ROWS - 1), max_size=9)

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(
        tier=st.sampled_from(["host", "disk"]),
        shape=st.sampled_from(optimizers),
        slots=st.sampled_from([1, 8, 30, 2 * ROWS]),
        host_rows=st.sampled_from([0, 3, 25]),
        depth=st.integers(1, 3),
        lookahead=st.sampled_from([0, 1, 7]),
        batches=st.lists(
            st.tuples(bag, bag, st.booleans(), st.integers(1, 6)), min_size=10, max_size=30
        ),
    )
    def check(tier, shape, slots, host_rows, depth, lookahead, batches):
        optimizer, width = shape
        cache, shards = cache_of(device, tier, optimizer, width, slots, host_rows, depth)
        in_flight, updates, trained = deque(), {}, set()

        def expected(shard, row):
            weights = initial_rows(SEED, shard.table, SCALE, torch.tensor([row]), shard.columns)[0]
            state = torch.zeros(width if optimizer != "rowwise_adagrad" else ())
            values = dict.fromkeys(cache.layout.parts, state) | {"weights": weights}
            for update in updates.get((shard, row), []):
                values = {name: x + update * len(name) for name, x in values.items()}
            return values

        def assert_holds(tensors, at, key):
            for name, values in expected(*key).items():
                assert torch.equal(tensors[name][at].cpu(), values), (key, name)

        def finish():
            """As late as the depth allows, check a batch's slots and then train them."""
            number, slot_of, training = in_flight.popleft()
            tensors = cache.backend.buffers.tensors(0)
            assert len(set(slot_of.values())) == len(slot_of)
            for key, slot in slot_of.items():
                assert_holds(tensors, slot, key)
                if training:
                    updates.setdefault(key, []).append(number)
                    for name, tensor in tensors.items():
                        tensor[slot] += number * len(name)

        early = (look_ahead(cache, *x[:3], device, x[3], x[3] % 2) for x in batches)
        swaps = deque(islice(early, lookahead))
        for number, (first, second, training, _) in enumerate(batches, 1):
            swaps.extend(islice(early, 1))
            keys = [(shards[0], r) for r in first] + [(shards[1], ROWS + r) for r in second]
            found, (distinct, *_) = swaps.popleft()()
            assert distinct == len(set(keys)) == len(set(zip(keys, found, strict=True)))
            in_flight.append((number, dict(zip(keys, found, strict=True)), training))
            trained |= set(keys) if training else set()
            if len(in_flight) == depth:
                finish()
        while in_flight:
            finish()

        dirty_bytes = cache.dirty_bytes()[DirtyLevel.IN_FULL]
        assert dirty_bytes == len(trained) * row_bytes(cache.backend.buffers.tensors(0))
        listed = []
        for shard, rows, tensors in trained_rows(cache):
            for at, row in enumerate(rows.tolist()):
                assert_holds(tensors, at, (shard, row))
                listed.append((shard, row))
        assert len(set(listed)) == len(listed)
        assert trained == set(listed)

    check()


SHAPES = [("sgd", 200), ("rowwise_adagrad", 128), ("adagrad", 10)]


def test_a_cache_keeps_every_row_as_a_dictionary_would():
    check_against_a_dictionary(torch.device("cpu"), 30, SHAPES)


@pytest.mark.gpu
def test_a_cache_on_a_gpu_keeps_every_row_as_a_dictionary_would():
    check_against_a_dictionary(torch.device("cuda:0"), 50, [*SHAPES, ("adam", 24), ("adam", 2044)])


def test_interpreted_gpu_kernels_keep_every_row_as_a_dictionary_would(interpreter):
    def work(comm):
        on_gpu = swap.operators_for(torch.device("cuda"))
        with patch.object(swap, "swap_cpu", on_gpu), patch.object(on_gpu, "SWAP_FLOATS", 256):
            check_against_a_dictionary(comm.device, 4, SHAPES)

    interpreter.run(1, work)


def check_update_order(device):
    """A resumed run has the same rows in other slots."""
    from trainer.ops.triton.embedding_bag import sort_bags

    first, second = [7, 3, 7, 9, 3, 7], [3, 0, 3]
    for earlier in ([], [9, 1, 7, 2]):
        cache, _ = cache_of(device, "host", "sgd", 4, slots=30)
        bring_in(cache, earlier, [], True, device)
        bags = bags_of(first, second, device, padding=2 + len(earlier))
        cache.make_room(len(bags.ids))
        slot_bags, _ = cache.assign(bags, True)
        slots, bag_rows = sort_bags(slot_bags, 2, rows=31)
        ids = cache.slots.hash_table.keys[slots[:9]] - 1
        assert ids.tolist() == [ROWS + 3, ROWS + 3, ROWS, 9, 7, 7, 7, 3, 3]
        assert bag_rows[:9].tolist() == [1] * 3 + [0] * 6
        assert (slots[9:] == NO_KEY).all()


def test_an_interpreted_update_goes_by_the_rows_ids_whichever_slots_they_have(interpreter):
    def work(comm):
        with patch.object(swap, "swap_cpu", swap.operators_for(torch.device("cuda"))):
            check_update_order(comm.device)

    interpreter.run(1, work)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def test_a_cache_keeps_the_rows_that_are_in_use_and_moves_only_those_that_missed(device):
    cache, _ = cache_of(device, "host", "sgd", 4, slots=1000, depth=2, rows=10**4)
    hot = range(100)
    for step in range(150):
        cold = range(20 * step, 20 * step + 20)
        _, (distinct, misses, came, went) = bring_in(cache, hot, cold, True, device)
        assert (distinct, misses, came) == (120, 20 if step else 120, 0)
        assert went == (0 if step < 25 else 20) or 25 <= step < 60  # stripes fill unevenly
    assert bring_in(cache, hot, range(20), True, device)[1] == [120, 20, 20, 20]


def test_a_cache_moves_its_memory_only_within_its_depth_of_a_larger_batch(device):
    cache, _ = cache_of(device, "host", "sgd", 4, slots=30, depth=3, rows=1000)
    moved = []
    for step in range(40):
        before = cache.slots.count, cache.backend.buffers.padded_weights(0).data_ptr()
        bring_in(cache, range(8 * step, 8 * step + 8), [], True, device, 2 if step < 20 else 22)
        if cache.slots.count > before[0]:
            moved.append(step)
        else:
            assert cache.backend.buffers.padded_weights(0).data_ptr() == before[1]
    assert moved == [20, 21, 22]


@pytest.mark.gpu
def test_a_graph_replays_assign_and_swap():
    device, rows, capacity = torch.device("cuda:0"), 5000, 400
    cache, _ = cache_of(device, "host", "rowwise_adagrad", 128, 2 * capacity, depth=2, rows=rows)
    touches, generator = torch.zeros(2 * rows), torch.Generator().manual_seed(0)
    held = bags_of([], [], device, capacity)

    def step():
        bags, moves = cache.assign(held, True)
        cache.swap(moves)
        cache.backend.buffers.tensors(0)["sum"][bags.ids] += 1

    cache.make_room(capacity)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for count in range(0, 200, 2):
        first, second = torch.randint(rows, (2, count), generator=generator)
        bags = bags_of(first.tolist(), second.tolist(), device, capacity - 2 * count)
        for buffer, values in zip(held[:2], bags[:2], strict=True):
            buffer.copy_(values)
        cache.make_room(capacity)
        graph.replay()
        touches[torch.cat([first, second + rows])] += 1
    torch.cuda.synchronize()
    found = torch.zeros_like(touches)
    for shard, ids, tensors in trained_rows(cache):
        found[ids] = tensors["sum"]
        initial = initial_rows(SEED, shard.table, SCALE, ids, shard.columns)
        assert torch.equal(tensors["weights"], initial)
    assert torch.equal(found, touches)
    assert cache.slots.count == 2 * capacity


@pytest.mark.gpu
def test_a_cache_that_cannot_grow_names_the_remedy():
    device = torch.device("cuda:0")
    cache, _ = cache_of(device, "disk", "adam", 2044, slots=8, rows=10**9)
    ids = torch.arange(2 * 10**7, device=device)
    with pytest.raises(RunError, match=r"tables\.a: .* 25,000,000 rows.*max_length"):
        cache.assign(Bags(ids, torch.tensor([0, 0, len(ids)], device=device)), True)


@pytest.mark.gpu
def test_rows_survive_the_pinning_of_more_memory_and_many_keys_at_once():
    device, rows = torch.device("cuda:0"), 10**6
    cache, _ = cache_of(device, "host", "rowwise_adagrad", 128, 10**5, depth=2, rows=rows)
    touches, generator = torch.zeros(2 * rows, device=device), torch.Generator().manual_seed(0)
    for _ in range(60):
        ids = torch.randint(rows, (40_000,), generator=generator).to(device)
        cache.make_room(len(ids))
        bags, moves = cache.assign(
            Bags(ids, torch.tensor([0, 20_000, 40_000], device=device)), True
        )
        cache.swap(moves)
        cache.backend.buffers.tensors(0)["sum"][bags.ids] += 1
        touches[torch.cat([ids[:20_000], ids[20_000:] + rows])] += 1
    listed = 0
    for shard, ids, tensors in trained_rows(cache):
        assert torch.equal(tensors["sum"], touches.cpu()[ids])
        initial = initial_rows(SEED, shard.table, SCALE, ids, shard.columns)
        assert torch.equal(tensors["weights"], initial)
        listed += len(ids)
    assert listed == touches.count_nonzero()


@pytest.mark.gpu
def test_the_disks_thread_allocates_nothing_on_the_gpu():
    """Its stream is the one whose memory a growing cache frees, while a lane still reads that."""
    gpu = torch.device("cuda:0")
    cache, _ = cache_of(gpu, "disk", "sgd", 4, slots=8, host_rows=3)
    for first in range(0, ROWS, 4):
        _, moves = cache.assign(bags_of(range(first, first + 4), [0], gpu, padding=3), True)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        found = cache.find(moves)
        fetched = cache.store.fetch(found, cache.store.read_ahead(found))
        cache.store.write_back(fetched)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert len(found.incoming) >= 4
