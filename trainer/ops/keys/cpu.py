"""`interface.Operators` on a CPU. That protocol documents each function."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.ops.initializer import initial_values, seeds_of
from trainer.ops.keys.interface import (
    ADDRESS,
    BUCKETS,
    END,
    ENTRY_BYTES,
    FIRST_ID,
    FREE_ADDRESS,
    FREE_COUNT,
    GIVEN,
    MIN_COUNT,
    NO_SHARD,
    ROWS,
    SALT,
    SCALE,
    STORE,
    TABLE_KEY,
    UNKNOWN_ID,
    USED,
    Answers,
    Keys,
    NewRows,
)
from trainer.runtime.pointers import compiled, high_product, kernel, load, mix, prefetch
from trainer.runtime.pointers import store as write

_WORD, _VALUE, _LAST_SEEN = 8, 8, 12  # bytes into an entry
_ADMITTED = -(2**31)  # the value of an id that is about to get its row
_AHEAD = 12  # keys whose buckets are on their way into the processor's cache


def locate(entries: Tensor, salt: int, keys: Tensor, claims: bool) -> tuple[Tensor, Tensor]:
    found, values = _locate(entries.data_ptr(), len(entries), salt, keys.numpy(), claims)
    return torch.from_numpy(found), torch.from_numpy(values)


def move(
    old: Tensor, new: Tensor, salt: int, horizon: tuple[int, int, int], freed: Tensor
) -> tuple[int, int]:
    tables = old.data_ptr(), len(old), new.data_ptr(), len(new)
    return _move(*tables, salt, tuple(horizon), freed.numpy())


def count(shards: Tensor, keys: Keys, step: Tensor | None) -> Answers:
    repeats = np.zeros(0, np.int32) if keys.repeats is None else keys.repeats.numpy()
    arrays = shards.numpy(), keys.keys.numpy(), keys.shards.numpy(), repeats
    return Answers(*map(torch.from_numpy, _count(*arrays, -1 if step is None else int(step))))


def give_rows(
    shards: Tensor, keys: Keys, answers: Answers, store: int, supply: Tensor, new: NewRows
) -> None:
    tensors = shards, keys.keys, keys.shards, answers.waiting, answers.is_new, supply, *new
    _give_rows(store, *(tensor.numpy() for tensor in tensors))


def answer_waiting(shards: Tensor, keys: Keys, answers: Answers) -> None:
    _answer_waiting(*(x.numpy() for x in (shards, keys.shards, answers.waiting, answers.ids)))


def reset(
    shards: Tensor, new: NewRows, store: int, slots: Tensor, parts: list[Tensor], width: int
) -> None:
    own = slice(*new.bounds[store : store + 2].tolist())
    if own.start == own.stop:
        return
    fields = shards[new.shards[own]]
    seeds = seeds_of(fields[:, TABLE_KEY], new.keys[own])
    weights = initial_values(seeds, fields.view(torch.float64)[:, SCALE, None], range(width))
    for part in parts:
        part.index_fill_(0, slots[own], 0)
    parts[0][:, :width].index_copy_(0, slots[own], weights.to(parts[0].dtype))


@kernel
def _locate(
    table: int, buckets: int, salt: int, keys: np.ndarray, claims: bool
) -> tuple[np.ndarray, np.ndarray]:
    found = np.empty(len(keys), np.int64)
    values = np.empty(len(keys), np.int64)
    for n in range(len(keys)):
        if n + _AHEAD < len(keys):
            prefetch(_first_entry(table, buckets, salt, keys[n + _AHEAD]))
        entry = _entry(table, buckets, salt, keys[n])
        if claims and not load(entry + _WORD, np.int64):
            write(entry, keys[n])
            write(entry + _LAST_SEEN, np.int32(-1))
        found[n] = (entry - table) // ENTRY_BYTES
        values[n] = load(entry + _VALUE, np.int32)
    return found, values


@kernel
def _move(
    old: int, old_buckets: int, new: int, buckets: int, salt: int, horizon: Any, freed: np.ndarray
) -> tuple[int, int]:
    step, last_key, count_step = horizon
    moved = 0
    found = 0
    for entry in range(old, old + ENTRY_BYTES * old_buckets, ENTRY_BYTES):
        key = load(entry, np.int64)
        value = load(entry + _VALUE, np.int32)
        last_seen = load(entry + _LAST_SEEN, np.int32)
        if value == 0 or (value < 0 and last_seen <= count_step):
            continue
        if last_seen > step or (last_seen == step and key > last_key):
            target = _entry(new, buckets, salt, key)
            write(target, key)
            write(target + _WORD, load(entry + _WORD, np.int64))
            moved += 1
        elif value > 0:
            freed[found] = value
            found += 1
    return moved, found


@kernel
def _count(
    shards: np.ndarray, keys: np.ndarray, numbers: np.ndarray, repeats: np.ndarray, step: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`repeats` is empty if all are 1, and `step` is negative if there is none."""
    ids = keys.copy()
    waiting = np.zeros(len(keys), np.int64)
    is_new = np.zeros(len(keys), np.uint8)
    for n in range(len(keys)):
        later = min(n + _AHEAD, len(keys) - 1)
        s = numbers[later]
        prefetch(_first_entry(shards[s, ADDRESS], shards[s, BUCKETS], shards[s, SALT], keys[later]))
        s = numbers[n]
        if s == NO_SHARD:
            continue
        entry = _entry(shards[s, ADDRESS], shards[s, BUCKETS], shards[s, SALT], keys[n])
        value = load(entry + _VALUE, np.int32)
        ids[n] = shards[s, FIRST_ID] + value if value > 0 else shards[s, UNKNOWN_ID]
        if step < 0 or not shards[s, MIN_COUNT]:
            continue
        write(entry + _LAST_SEEN, np.int32(step))
        if value > 0:
            continue
        waiting[n] = entry
        if value != _ADMITTED:
            shards[s, USED] += value == 0
            total = (repeats[n] if len(repeats) else 1) - value
            is_new[n] = total >= shards[s, MIN_COUNT]
            shards[s, ROWS] += is_new[n]
            write(entry, keys[n])
            write(entry + _VALUE, np.int32(_ADMITTED if is_new[n] else -total))
    return ids, waiting, is_new


@kernel
def _give_rows(
    store: int,
    shards: np.ndarray,
    keys: np.ndarray,
    numbers: np.ndarray,
    waiting: np.ndarray,
    is_new: np.ndarray,
    supply: np.ndarray,
    new_rows: np.ndarray,
    new_keys: np.ndarray,
    new_shards: np.ndarray,
    bounds: np.ndarray,
) -> None:
    place = bounds[store]
    for n in range(len(keys)):
        if is_new[n] and shards[numbers[n], STORE] == store:
            ticket = supply[GIVEN] + place - bounds[store]
            row = supply[END] + ticket - supply[FREE_COUNT]
            if ticket < supply[FREE_COUNT]:
                row = load(supply[FREE_ADDRESS] + 8 * ticket, np.int64)
            write(waiting[n] + _VALUE, np.int32(row))
            new_rows[place] = row
            new_keys[place] = keys[n]
            new_shards[place] = numbers[n]
            place += 1
    bounds[store + 1] = place


@kernel
def _answer_waiting(
    shards: np.ndarray, numbers: np.ndarray, waiting: np.ndarray, ids: np.ndarray
) -> None:
    for n in range(len(ids)):
        value = load(waiting[n] + _VALUE, np.int32) if waiting[n] else 0
        if value > 0:
            ids[n] = shards[numbers[n], FIRST_ID] + value


@compiled
def _first_entry(table: int, buckets: int, salt: int, key: int) -> Any:
    return table + ENTRY_BYTES * high_product(mix(key + salt), buckets)


@compiled
def _entry(table: int, buckets: int, salt: int, key: int) -> Any:
    """Return the address of the key's entry or, if it has none, of the empty one it would get."""
    entry = _first_entry(table, buckets, salt, key)
    while load(entry + _WORD, np.int64) and load(entry, np.int64) != key:
        entry = table + ((entry - table + ENTRY_BYTES) & (ENTRY_BYTES * buckets - 1))
    return entry
