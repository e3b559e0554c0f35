"""Packs a file's raw columns into records.

Compiled code reads the common types and notations directly. A column that has anything else is
first converted by `trainer.data.transforms`, which knows them all and words the errors.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.schema import MAX_BAG_LENGTH, FeatureConfig, TableConfig
from trainer.data.records import packing_kernels as kernels
from trainer.data.records.arrow_arrays import Kind
from trainer.data.records.layout import RecordLayout, Slot
from trainer.data.records.packing_steps import STEP, Nesting, Role
from trainer.data.transforms.parsing.ids import SPELLINGS, bag_texts, id_keys

_KINDS = {pa.type_for_alias(kind.name.lower()): kind for kind in Kind}
_TEXTS = (Kind.STRING, Kind.LARGE_STRING)
_NESTINGS = {
    pa.ListType: Nesting.LIST,
    pa.LargeListType: Nesting.LARGE_LIST,
    pa.FixedSizeListType: Nesting.FIXED_SIZE_LIST,
}
_SPELLINGS = np.array([int.from_bytes(text.encode(), "little") for text in SPELLINGS])
_UNLIMITED = 2**62
_SPLIT = pc.get_function("split_pattern")

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SlotSource(NamedTuple):
    """The raw column that one slot of the records is made from."""

    name: str
    is_signed: bool = False  # a label that is written as -1 and 1
    feature: FeatureConfig | None = None
    table: TableConfig | None = None
    needs_lists: bool = False  # a feature for which text that is no list is refused
    is_binary: bool = True  # the kernels read no other labels


class Packer:
    """Packs record batches of one `schema`. `sources` has an item for each slot of the layout."""

    def __init__(
        self, layout: RecordLayout, sources: Sequence[SlotSource], schema: pa.Schema
    ) -> None:
        self._header_bytes = layout.header_bytes
        slots = self._slots = list(layout.slots.values())
        self._converted_steps = np.array(list(map(_converted_step, slots, sources)), STEP)
        self._raw_steps = self._converted_steps.copy()
        self._unreadable = []
        self._joined: list[tuple[int, str]] = []  # raw columns to split, each with its separator
        self._keyed: dict[int, tuple[int, FeatureConfig]] = {}  # by slot, with the raw column
        for n, (slot, source) in enumerate(zip(slots, sources, strict=True)):
            index = schema.get_field_index(source.name)
            if source.feature and source.table and source.table.is_keyed:
                self._keyed[n] = index, source.feature
            kind = schema.field(index).type
            if separator := _plain_separator(source, kind):
                self._joined.append((index, separator))
                index = len(schema) + len(self._joined) - 1
                kind = pa.list_(kind)
            step = _raw_step(slot, source, kind)
            if step is None:
                self._unreadable.append(n)
            else:
                step["column"] = index
                self._raw_steps[n] = step
        # One for each slot, of which only those with the role TEXTS are used.
        self._text_steps = self._raw_steps.copy()
        has_texts = (self._raw_steps["role"] == Role.KEYS) & np.isin(
            self._raw_steps["kind"], _TEXTS
        )
        self._text_steps["role"][has_texts] = Role.TEXTS

    def pack(self, raw: pa.RecordBatch, convert: Callable[[int], pa.Array]) -> pa.LargeBinaryArray:
        """Return a record for each row. `convert(n)` returns the samples' column for slot n."""
        steps = self._raw_steps
        text_steps = self._text_steps
        declined = self._unreadable
        offsets = np.empty(len(raw) + 1, np.int64)
        raw = self._with_split_columns(raw)
        while True:
            if declined:
                steps = steps.copy()
                steps[declined] = self._converted_steps[declined]
                steps["column"][declined] = raw.num_columns + np.arange(len(declined))
                columns = [*raw.columns, *map(convert, declined)]
                text_steps = self._with_converted_texts(text_steps, declined, columns)
                raw = pa.record_batch(columns, names=[""] * len(columns))
            all_steps = steps
            if self._keyed:
                all_steps = np.concatenate([steps, text_steps[text_steps["role"] == Role.TEXTS]])
            _, capsule = raw.__arrow_c_array__()
            batch = _capsule_pointer(capsule, b"arrow_array")
            most_bytes = kernels.measure(batch, all_steps, self._header_bytes, offsets)
            data = pa.allocate_buffer(most_bytes, resizable=True)
            found = kernels.fill(
                batch, all_steps, self._header_bytes, offsets, data.address, _SPELLINGS
            )
            if not (declined := found.tolist()):
                if offsets[-1] < 0.9 * most_bytes:  # as where lists are mostly padding
                    data.resize(offsets[-1], shrink_to_fit=True)
                buffers = [None, pa.py_buffer(offsets), data]
                return pa.Array.from_buffers(pa.large_binary(), len(raw), buffers)

    def pack_plain(self, raw: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the records' bytes and offsets, or None unless the kernels read every value.

        This is for a few rows to score, which `pack` would spend most of its time wrapping in
        Arrow's types. The records have no texts.
        """
        if self._unreadable:
            return None
        _, capsule = self._with_split_columns(raw).__arrow_c_array__()
        batch = _capsule_pointer(capsule, b"arrow_array")
        offsets = np.empty(raw.num_rows + 1, np.int64)
        arguments = batch, self._raw_steps, self._header_bytes, offsets
        data = np.empty(kernels.measure(*arguments), np.uint8)
        declined = kernels.fill(*arguments, pa.py_buffer(data).address, _SPELLINGS)
        return None if len(declined) else (data, offsets)

    def _with_split_columns(self, raw: pa.RecordBatch) -> pa.RecordBatch:
        for index, separator in self._joined:
            options = pc.SplitPatternOptions(separator)  # a packer is pickled, and these cannot be
            raw = raw.append_column("", _SPLIT.call([raw.column(index)], options))
        return raw

    def _with_converted_texts(
        self, steps: np.ndarray, declined: list[int], columns: list[pa.Array]
    ) -> np.ndarray:
        """Add the texts of the declined slots to `columns`, and return steps that read those."""
        steps = steps.copy()
        for n in self._keyed.keys() & declined:
            column, feature = self._keyed[n]
            texts = bag_texts(columns[column], feature)
            if texts is None:
                steps["role"][n] = Role.KEYS
            else:
                steps[n] = _step(Role.TEXTS, self._slots[n], texts.type)
                steps["column"][n] = len(columns)
                columns.append(texts)
        return steps


def _step(role: Role, slot: Slot, column_type: pa.DataType) -> np.ndarray | None:
    """Return the step that reads a column of this type, or None if the kernels cannot."""
    step = np.zeros((), STEP)
    step["role"] = role
    step["offset"] = slot.offset
    step["value_bytes"] = slot.values.byte_width
    step["max_length"] = _UNLIMITED
    step["most_ids"] = MAX_BAG_LENGTH
    step["rows"] = np.iinfo(np.int64).max
    step["index_kind"] = -1
    if nesting := _NESTINGS.get(type(column_type)):
        step["nesting"] = nesting
        step["list_size"] = getattr(column_type, "list_size", 0)
        column_type = column_type.value_type
    if pa.types.is_dictionary(column_type) and _kind(column_type.value_type) in _TEXTS:
        step["index_kind"] = _KINDS[column_type.index_type]
        column_type = column_type.value_type
    kind = _kind(column_type)
    if kind is None:
        return None
    step["kind"] = kind
    return step


def _kind(values: pa.DataType) -> Kind | None:
    # An extension type need not be hashable.
    return None if isinstance(values, pa.BaseExtensionType) else _KINDS.get(values)


def _converted_step(slot: Slot, source: SlotSource) -> np.ndarray:
    """Return the step for a column that the transforms have made, and which is only copied."""
    if slot.width:
        step = _step(Role.COPY, slot, slot.field.type)
    elif source.table:
        step = _step(Role.KEYS if source.table.is_keyed else Role.DIRECT_IDS, slot, slot.field.type)
    else:
        step = _step(Role.ID_WEIGHTS, slot, pa.large_list(pa.int32()))
    assert step is not None
    return step


def _plain_separator(source: SlotSource, column_type: pa.DataType) -> str | None:
    """Return the separator if splitting a column at it gives lists that the kernels can read.

    They decline an id that starts with a bracket, so a printed list still reaches the transforms.
    """
    feature = source.feature
    if not feature or feature.is_weighted or source.needs_lists or column_type != pa.string():
        return None
    return None if set(feature.list_separator or "") & set("[{") else feature.list_separator


def _raw_step(slot: Slot, source: SlotSource, column_type: pa.DataType) -> np.ndarray | None:
    """Return the step for a file's own column, or None if it always has to be converted."""
    feature = source.feature
    if feature and source.table:
        role = Role.DIRECT_IDS if source.table.ids == "direct" else Role.HASHED_IDS
        step = _step(Role.KEYS if source.table.is_keyed else role, slot, column_type)
        if step is None or feature.is_weighted:
            return None
        is_one_text = step["kind"] in _TEXTS and step["nesting"] == Nesting.NONE
        if is_one_text and (feature.list_separator or source.needs_lists):
            return None
        step["rows"] = source.table.rows or 0
        step["max_length"] = feature.max_length or _UNLIMITED
        if feature.padding_id is not None:
            step["is_padded"] = True
            step["padding"] = _key_of(feature.padding_id)
        return step

    name = slot.field.name
    if name.startswith("label") and source.is_binary:
        role = Role.SIGNED_LABEL if source.is_signed else Role.LABEL
    elif name == "sample_weight":
        role = Role.SAMPLE_WEIGHT
    elif slot.field.type == pa.float64():
        role = Role.NUMBER
    else:
        return None
    step = _step(role, slot, column_type)
    is_flat = step is not None and step["nesting"] == Nesting.NONE and step["index_kind"] < 0
    return step if is_flat else None


@lru_cache
def _key_of(text: str) -> int:
    keys, _ = id_keys(pa.array([text]), direct=False)
    return int(keys[0])
