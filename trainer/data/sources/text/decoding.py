"""Opens a text file as a stream of UTF-8, whatever its compression and encoding."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.sources.options import compression_of
from trainer.io.object_file import opened_stream
from trainer.io.version import Version

UTF8 = "utf-8"
HEAD_BYTES = 2**20
MAX_LINE_BYTES = 2**22

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: UTF8,
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(path: str, declared: str | None) -> str:
    """Return a file's encoding: that of its byte-order mark, or else `declared`, or else UTF-8."""
    encoding = codecs.lookup(declared or UTF8).name.removesuffix("-sig")
    with text_stream(path, UTF8) as stream:
        head = stream.read(4 if encoding == UTF8 else HEAD_BYTES)
    for mark, marked in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark) and not head.startswith(codecs.BOM_UTF32_LE):
            return marked
    if encoding != UTF8 and _is_utf8_beyond_ascii(head):
        raise UserError(
            f"{path} is UTF-8, and as {declared} its ids would be garbled. Set data.encoding, or "
            "--encoding, to utf-8. If other files are not UTF-8, save them all alike."
        )
    return encoding


def _is_utf8_beyond_ascii(head: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return not codecs.getincrementaldecoder(UTF8)().decode(head).isascii()
    return False


@contextmanager
def text_stream(
    path: str, encoding: str, version: Version | None = None
) -> Iterator[pa.NativeFile]:
    """Open a file's text from its start, decompressed if its name says so."""
    try:
        with opened_stream(path, compression_of(path), version) as stream:
            yield pa.transcoding_input_stream(stream, encoding, UTF8)
    except UnicodeError:
        raise wrong_encoding(path, encoding) from None


def numbered_lines(path: str, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, each with its number."""
    with text_stream(path, encoding) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace")
        lines = iter(partial(text.readline, MAX_LINE_BYTES), "")
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield number, line


def wrong_encoding(path: str, encoding: str) -> UserError:
    return UserError(
        f"{path} is not {encoding.upper()}. Name its encoding, such as latin-1 or cp1252, with "
        "data.encoding or --encoding."
    )
