"""Parses the plainest ids and numbers from UTF-8, in compiled code. A `text` is its address."""

from typing import Any

import numpy as np

from trainer.data.records.layout import LENGTH_BYTES
from trainer.runtime.pointers import SIGNED_GOLDEN, compiled, load, mix

# The state of a text, as an id.
UNSEEN = 0
MISSING = 1
INTEGER = 2
TEXT = 3
DECLINED = 4

_EACH_BYTE = 0x0101010101010101
_TOP_BITS = np.int64(_EACH_BYTE) << 7
_LOWER_CASE = 0x2020202020
_ZERO, _NINE, _MINUS, _PLUS, _POINT, _SPACE, _E, _BRACE = b"09-+. e{"


@compiled
def parse_number(text: int, size: int) -> float:
    """Parse an empty text as NaN, and a decimal of up to 15 digits. Return inf for any other.

    Those digits and their power of ten are exact in float64, so the quotient is rounded rightly.
    """
    if not size:
        return np.nan
    is_negative = load(text, np.uint8) == _MINUS
    digits = 0
    whole: Any = 0
    divisor = 0  # until the point is met
    for address in range(text + is_negative, text + size):
        byte = np.int64(load(address, np.uint8))
        if _ZERO <= byte <= _NINE:
            whole = 10 * whole + byte - _ZERO
            digits += 1
            divisor *= 10
        elif byte == _POINT and not divisor:
            divisor = 1
        else:
            return np.inf
    if not 0 < digits <= 15:
        return np.inf
    value = whole / max(divisor, 1)
    return -value if is_negative else value


@compiled
def parse_id(text: int, size: int, data_end: int, spellings: np.ndarray) -> tuple[Any, int]:
    """Return a text's key and its state. No byte is read at `data_end` or beyond."""
    if not size:
        return 0, MISSING
    end = text + size
    first = np.int64(load(text, np.uint8))
    last = np.int64(load(end - 1, np.uint8))
    # What may need trimming, or be a printed list. [ is the capital of { in ASCII.
    if first <= _SPACE or last <= _SPACE or first | _SPACE == _BRACE:
        return 0, DECLINED
    if (first | last) >= 0x80 and (
        _may_be_space(text, end)
        or _may_be_space(max(end - 2, text), end)
        or _may_be_space(max(end - 3, text), end)
    ):
        return 0, DECLINED

    key: Any = size
    word = 0
    letters = 0
    signs = 0
    for n in range((size + 7) // 8):
        word = _word(text + 8 * n, min(size - 8 * n, 8), data_end)
        key += mix(word + (n + 1) * SIGNED_GOLDEN)
        letters |= word & (0x40 * _EACH_BYTE)
        signs |= _has_byte(word, _POINT) | _has_byte(word, _PLUS)
    if size <= 5:
        for n in range(len(spellings)):
            if word | _LOWER_CASE == spellings[n] | _LOWER_CASE:
                return 0, DECLINED
    if letters and not signs:  # no number, which spares most texts the branches below
        return key, TEXT

    digits = text + (first == _MINUS)
    after = digits
    magnitude = np.uint64(0)
    while after < end and _ZERO <= load(after, np.uint8) <= _NINE:
        magnitude = magnitude * np.uint64(10) + np.uint64(load(after, np.uint8) - _ZERO)
        after += 1
    if after == end:
        has_leading_zero = after - digits > 1 and load(digits, np.uint8) == _ZERO
        greatest = np.uint64(2**63 - 1) + np.uint64(first == _MINUS)
        if 0 < after - digits <= 19 and magnitude <= greatest and not has_leading_zero:
            return -np.int64(magnitude) if first == _MINUS else np.int64(magnitude), INTEGER
    elif after > digits and _may_be_float(after, end):
        return 0, DECLINED
    return key, TEXT


@compiled
def text_key(text: int, size: int) -> Any:
    """Return the key of a text that is known to be no integer."""
    key: Any = size
    for n in range((size + 7) // 8):
        word = _word(text + 8 * n, min(size - 8 * n, 8), text + size)
        key += mix(word + (n + 1) * SIGNED_GOLDEN)
    return key


@compiled
def text_entry_bytes(size: int) -> int:
    """Return what a text takes in a record, with its length and its padding."""
    return LENGTH_BYTES + (size + 3) // 4 * 4


@compiled
def _has_byte(word: Any, byte: int) -> Any:
    """Return a word that is 0 unless one of this word's bytes is `byte`."""
    differences = word ^ (byte * _EACH_BYTE)
    return (differences - _EACH_BYTE) & ~differences & _TOP_BITS


@compiled
def _may_be_space(text: int, end: int) -> bool:
    """Whether the UTF-8 at `text` starts as one of Unicode's spaces beyond ASCII does."""
    if end - text < 2:
        return False
    pair = 256 * np.int64(load(text, np.uint8)) + np.int64(load(text + 1, np.uint8))
    return pair in (0xC285, 0xC2A0, 0xE19A, 0xE1A0, 0xE280, 0xE281, 0xE380)


@compiled
def _may_be_float(after_digits: int, end: int) -> bool:
    """Whether a text goes on from its first digits as 7.0 or 7e+20 would, and not as 1.2.3."""
    byte = load(after_digits, np.uint8)
    if byte != _POINT:
        has_plus = after_digits + 1 < end and load(after_digits + 1, np.uint8) == _PLUS
        return bool(has_plus and byte | _SPACE == _E)
    for address in range(after_digits + 1, end):  # noqa: SIM110 (Numba has no generator for `all`)
        if load(address, np.uint8) == _POINT:
            return False
    return True


@compiled
def _word(address: int, size: int, data_end: int) -> Any:
    """Return `size` bytes, from 1 to 8, as a little-endian int64."""
    if address + 8 <= data_end:
        spare_bits = np.uint64(64 - 8 * size)
        return np.int64((load(address, np.uint64) << spare_bits) >> spare_bits)
    word: Any = 0
    for n in range(size):
        word |= np.int64(load(address + n, np.uint8)) << (8 * n)
    return word
