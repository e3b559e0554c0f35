"""Hash tables of keys, and the operators that `cpu` and `gpu` both provide for them.

A table's `entries` are int64 [2^n, 2], with linear probing. An entry is a key and then a word of
two int32, which is 0 in an empty bucket:

    value       the id's row if it is positive, and else minus its count
    last_seen   the step in which it last came; negative while an operator has claimed the entry

A key's first bucket is the top bits of its hash. So entries lie nearly in the order of their
hashes, and moving them to a table of another size is one pass through both.

A batch's operators serve all of a worker's shards at once. They find each one's table through its
row in `shards` [shards, FIELDS], so a table can be replaced while a CUDA graph uses it. A
last row of zeros is there to be read for keys of no shard.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

ENTRY_BYTES = 16
VALUE, LAST_SEEN = 2, 3  # the columns of entries that are viewed as int32

# The columns of `shards`. The first five are a table's header.
ADDRESS, BUCKETS, SALT, USED, ROWS = range(5)  # the last two count its entries, and those with rows
HEADER = 5
MIN_COUNT = 5  # 0 if the shard never counts
FIRST_ID = 6  # the number in the whole table of the store's row 0
UNKNOWN_ID = 7
STORE = 8  # the number of its store among the worker's
TABLE_KEY = 9  # from `initializer.table_key`
SCALE = 10  # the bits of `init_scale` as a float64
FIELDS = 11

NO_SHARD = -1

# A store's `supply` [4] says which rows it gives out: first the FREE_COUNT int64 at FREE_ADDRESS,
# and then those from END on. GIVEN have gone so far.
FREE_ADDRESS, FREE_COUNT, END, GIVEN = range(4)


class Keys(NamedTuple):
    """Keys for a worker's shards. All fields are [keys], and a key may come several times."""

    keys: Tensor
    shards: Tensor  # int32: the number of each one's shard, or NO_SHARD
    repeats: Tensor | None  # int32: how many occurrences each stands for, if not 1


class Answers(NamedTuple):
    """What has been found out about `Keys`. All fields are [keys]."""

    ids: Tensor  # in the whole table, or UNKNOWN_ID; a key of no shard stands for itself
    waiting: Tensor  # the address of the key's entry if that was counted and had no row, or else 0
    is_new: Tensor  # uint8: 1 for one occurrence of each key that has now earned a row


class NewRows(NamedTuple):
    """The rows that a batch has admitted, store by store. The first three fields are [keys]."""

    rows: Tensor  # followed by zeros
    keys: Tensor
    shards: Tensor
    bounds: Tensor  # [stores + 1]: where each store's begin


class Operators(Protocol):
    """On a GPU, none of the last four waits for the device, and their results are repeatable."""

    def locate(
        self, entries: Tensor, salt: int, keys: Tensor, claims: bool
    ) -> tuple[Tensor, Tensor]:
        """Return each key's bucket or, if it has none, an empty one; and its value, as int64.

        With `claims`, each of the distinct keys takes its own, which the caller must then fill.
        """

    def move(
        self, old: Tensor, new: Tensor, salt: int, horizon: tuple[int, int, int], freed: Tensor
    ) -> tuple[int, int]:
        """Move all entries but those beyond the `Horizon`, whose rows are written to `freed`.

        Return how many entries were moved, and how many rows were freed.
        """

    def count(self, shards: Tensor, keys: Keys, step: Tensor | None) -> Answers:
        """Find the keys' rows. In a `step` [], also count the keys, and note that they have come.

        Every table must have room for its keys. `give_rows` must follow for each store.
        """

    def give_rows(
        self, shards: Tensor, keys: Keys, answers: Answers, store: int, supply: Tensor, new: NewRows
    ) -> None:
        """Give a store's new keys the next rows of its `supply`, and list them in `new`.

        The caller then adds their number to GIVEN.
        """

    def answer_waiting(self, shards: Tensor, keys: Keys, answers: Answers) -> None:
        """Complete `answers.ids` with the rows that were given."""

    def reset(
        self,
        shards: Tensor,
        new: NewRows,
        store: int,
        slots: Tensor,
        parts: list[Tensor],
        width: int,
    ) -> None:
        """Give a store's new rows their initial weights, of this true `width`, and zero state.

        Each lies at its item of `slots` [keys] in the `parts`: the weights, and then each state.
        """


def operators_for(device: torch.device) -> Operators:
    if device.type == "cpu":
        from trainer.ops.keys import cpu

        return cpu
    from trainer.ops.keys import gpu  # Triton is slow to import

    return gpu
