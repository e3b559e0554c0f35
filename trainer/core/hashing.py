"""The hash from an id to a table's row. Saved tables depend on it, so it can never change.

    integer id:  row = (mix(id + GOLDEN) >> 1) % rows
    text id:     the same, for the integer  length + sum(mix(word[j] + (j + 1) * GOLDEN))

`word[j]` is the text's j-th 8 bytes of UTF-8, little-endian and padded with zeros; `mix` is
SplitMix64's finaliser. All arithmetic wraps at 64 bits. The top bit is dropped so that signed
arithmetic, which is all that torch has on a GPU, gives the same row.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
MIX_LAST_SHIFT = 31
# How many keys are hashed at a time. A block stays in the CPU's cache for its dozen passes, yet is
# large enough that they seldom take the GIL from other threads.
BLOCK = 2**19

NO_GROUP = np.iinfo(np.int64).min  # the key of a sample that is in no group
NO_INDEX = -1  # in place of the index or the rank of what is not there


def mix(words: np.ndarray, spare: np.ndarray | None = None) -> np.ndarray:
    """Scramble uint64 words, one to one and in place. `spare` is scratch of the same shape."""
    for shift, multiplier in MIX_ROUNDS:
        spare = np.right_shift(words, shift, out=spare)
        words ^= spare
        words *= np.uint64(multiplier)
    words ^= np.right_shift(words, MIX_LAST_SHIFT, out=spare)
    return words


def hash_rows(keys: np.ndarray, rows: int, dtype: DTypeLike = np.int64) -> np.ndarray:
    """Map int64 keys [n] to the indices [n] of rows in a table that has `rows` of them."""
    indices = np.empty(len(keys), dtype)
    scratch = np.empty((2, min(len(keys), BLOCK)), np.uint64)
    for start in range(0, len(keys), BLOCK):
        block = keys[start : start + BLOCK].view(np.uint64)
        words, spare = scratch[:, : len(block)]
        mix(np.add(block, np.uint64(GOLDEN), out=words), spare)
        words >>= 1
        # This is `words % rows`. numpy has a fast path for dividing by a constant, but none for
        # the remainder.
        np.floor_divide(words, np.uint64(rows), out=spare)
        spare *= np.uint64(rows)
        np.subtract(words, spare, out=indices[start : start + BLOCK], casting="unsafe")
    return indices


def find_keys(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` among the `known` ones, which rise, or `NO_INDEX`."""
    if not len(known):
        return np.full(len(keys), NO_INDEX)
    indices = known.searchsorted(keys).clip(max=len(known) - 1)
    return np.where(known[indices] == keys, indices, NO_INDEX)


def text_keys(texts: pa.Array) -> np.ndarray:
    """Fold strings [n], without nulls, into int64 keys [n], in one pass over the bytes."""
    texts = texts.cast(pa.large_binary())
    _, offset_buffer, byte_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
    lengths = np.diff(offsets)
    padded = np.zeros(offsets[-1] + 8, np.uint8)
    padded[: offsets[-1]] = np.frombuffer(byte_buffer, np.uint8, offsets[-1])
    # A view with a stride of one byte, so that a word can be read from any offset.
    word_at_byte = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))

    counts = (lengths + 7) // 8  # of each text's words
    ends = np.cumsum(counts)
    index = np.arange(counts.sum()) - np.repeat(ends - counts, counts)  # of a word in its text
    words = word_at_byte[np.repeat(offsets[:-1], counts) + 8 * index]
    # A text's last word runs into the next text, whose bytes are masked out.
    spare_bits = 8 * np.maximum(8 * (index + 1) - np.repeat(lengths, counts), 0)
    words &= np.uint64(2**64 - 1) >> spare_bits.view(np.uint64)

    mixed = mix(words + (index + 1).view(np.uint64) * np.uint64(GOLDEN))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed)])
    return (sums[ends] - sums[ends - counts]).view(np.int64) + lengths
