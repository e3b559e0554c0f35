"""The operators of keyed tables against Python dicts, in tables that are nearly full."""

from collections import Counter

import numpy as np
import pytest
import torch

from trainer.ops.initializer import initial_rows, table_key
from trainer.ops.keys import cpu
from trainer.ops.keys.interface import (
    FIELDS,
    GIVEN,
    NO_SHARD,
    ROWS,
    USED,
    Keys,
    NewRows,
    operators_for,
)

# Each shard's min_count, first id, unknown id and store. The third is frozen.
RULES = [(1, 0, 0, 0), (5, 2**43, 1, 1), (0, 0, 2, 0), (2, 0, 3, 0)]
FREE = [90_000_001, 90_000_003]
SCALE = 0.05


def tables_on(device, buckets):
    tables = [torch.zeros(buckets, 2, dtype=torch.int64, device=device) for _ in RULES]
    scale = int(np.float64(SCALE).view(np.int64))
    rows = [
        [table.data_ptr(), buckets, 2**62 + n, 0, 0, *rule, table_key(0, str(n)), scale]
        for n, (table, rule) in enumerate(zip(tables, RULES, strict=True))
    ]
    return tables, torch.tensor([*rows, [0] * FIELDS], device=device)


def check_steps(operators, device, buckets, size):
    """Return all answers, having checked each step's against the dicts."""
    rng = np.random.default_rng(0)
    pool = rng.integers(-(2**63), 2**63, buckets * 7 // 8)
    pool[:4] = 0, -1, 2**63 - 1, -(2**63)
    tables, shards = tables_on(device, buckets)
    free = torch.tensor(FREE, device=device)
    supplies = torch.tensor([[free.data_ptr(), 2, 4, 0], [0, 0, 4, 0]], device=device)
    counts, rows, last_seen, every_answer = Counter(), {}, {}, []
    for step in range(1, 5):
        drawn = pool[(len(pool) * rng.random(size) ** 3).astype(int)]
        arrays = drawn, rng.integers(-1, 4, size, np.int32), rng.integers(1, 3, size, np.int32)
        keys = Keys(*(torch.tensor(x, device=device) for x in arrays))
        pairs = list(zip(arrays[1].tolist(), drawn.tolist(), strict=True))
        answers = operators.count(shards, keys, keys.shards.new_tensor(step))
        new = NewRows(*map(torch.zeros_like, (keys.keys, *keys[:2])), keys.keys.new_zeros(3))
        for store, supply in enumerate(supplies):
            operators.give_rows(shards, keys, answers, store, supply, new)
        supplies[:, GIVEN] += new.bounds.diff()
        operators.answer_waiting(shards, keys, answers)

        for pair, repeats in zip(pairs, arrays[2].tolist(), strict=True):
            if pair[0] != NO_SHARD and RULES[pair[0]][0]:
                counts[pair] += repeats
                last_seen[pair] = step
        earned = sorted(x for x in counts if counts[x] >= RULES[x[0]][0] and x not in rows)
        assert sorted(pairs[n] for n in answers.is_new.nonzero().flatten().tolist()) == earned
        listed = list(zip(new.shards.tolist(), new.keys.tolist(), strict=True))[: len(earned)]
        assert sorted(listed) == earned
        rows |= dict(zip(listed, new.rows.tolist(), strict=False))
        ids = {(n, key): RULES[n][1] + row for (n, key), row in rows.items()}
        expected = [key if n == NO_SHARD else ids.get((n, key), RULES[n][2]) for n, key in pairs]
        assert answers.ids.tolist() == expected
        assert operators.count(shards, keys, None).ids.tolist() == expected
        every_answer += expected

    for store, reused in enumerate([FREE, []]):
        given = sorted(row for (n, _), row in rows.items() if RULES[n][3] == store)
        assert given == [*range(4, 4 + len(given) - len(reused)), *reused]
    for n in range(len(RULES)):
        sizes = [sum(x[0] == n for x in known) for known in (counts, rows)]
        assert shards[n, [USED, ROWS]].tolist() == sizes
    check_reset(operators, shards, new)
    known = {x[1]: (rows.get(x, -counts[x]), seen) for x, seen in last_seen.items() if x[0] == 1}
    check_move(operators, tables[1], known)
    return every_answer


def check_reset(operators, shards, new):
    first, end = new.bounds[1:].tolist()
    slots = torch.arange(1, len(new.rows) + 1, device=shards.device)
    parts = [torch.ones(len(slots) + 1, width, device=shards.device) for width in (12, 1)]
    operators.reset(shards, new, 1, slots, parts, 10)
    expected = torch.ones(len(slots) + 1, 13)
    expected[first + 1 : end + 1] = 0
    initial = initial_rows(0, "1", SCALE, new.keys[first:end].cpu(), range(10))
    expected[first + 1 : end + 1, :10] = initial
    assert 0 < first < end
    assert torch.equal(torch.cat(parts, 1).cpu(), expected)


def check_move(operators, table, known):
    """`known` has each key's value and last step."""
    new, freed = torch.zeros_like(table), table.new_zeros(len(table))
    moved, found = operators.move(table, new, 7, (2, 0, 3), freed)
    later = {key: x for key, x in known.items() if (x[1], key) > (2, 0)}
    kept = {key: x for key, x in later.items() if x[0] > 0 or x[1] > 3}
    lost = sorted(x[0] for key, x in known.items() if x[0] > 0 and key not in later)
    assert (moved, sorted(freed[:found].tolist())) == (len(kept), lost)
    buckets, values = operators.locate(new, 7, table.new_tensor([*known]), False)
    entries = new.view(torch.int32)[buckets, 2:].tolist()
    assert entries == [list(kept.get(key, (0, 0))) for key in known]
    assert values.tolist() == [value for value, _ in entries]


def test_the_cpus_operators():
    check_steps(cpu, torch.device("cpu"), 1024, 4000)


def test_the_gpus_kernels_on_a_cpu(interpreter):
    def work(comm):
        from trainer.ops.keys import gpu

        check_steps(gpu, comm.device, 128, 300)

    interpreter.run(1, work)


@pytest.mark.gpu
def test_racing_threads_give_the_same_rows_each_time():
    device = torch.device("cuda:0")
    first, second = (check_steps(operators_for(device), device, 2**15, 200_000) for _ in range(2))
    assert first == second
