"""Runs the graph that `torch.export.save` has written as JSON, one operator after another.

`torch.export.load` takes two seconds to import the compiler, and trusts its file: it unpickles,
evaluates text as Python, and loads libraries. This only calls ATen's operators and arithmetic.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.core.errors import UserError

Json = dict[str, Any]

# By their numbers in torch's schema.
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_LAYOUTS = {7: torch.strided}
_BY_KEYWORD = 2

_LITERALS = {f"as_{x}{s}" for x in ("int", "bool", "string") for s in ("", "s")} | {"as_int_lists"}
_ARITHMETIC = "add sub mul floordiv truediv mod pow neg pos eq ne lt le gt ge and_ or_"
_ON_SIZES = "sym_not sym_int sym_float sym_ite sym_max sym_min"
_BOUND = "add.Tensor sub.Tensor mul.Tensor relu.default cat.default index_select.default"
_LINEAR = "torch.ops.aten.linear.default"
_FILE_OPERATORS = ("from_file", "save")
# This computes nothing, and would only take time.
_TYPE_CHECK = "torch.ops.aten._assert_tensor_metadata.default"


class UnsupportedGraphError(Exception):
    """The graph has something that is not run here, which the message names."""

    def refusal(self, model: str) -> UserError:
        return UserError(
            f"{model} has {self}, which Shardline does not load. A model that it loads or "
            "serves may have only plain tensors and torch's own operators."
        )


class _Slot(int):
    """An argument that is a value of the graph: its index among those."""

    def __repr__(self) -> str:
        return f"%{int(self)}"  # which tells it from a number


class _SlotList(tuple[Any, ...]):
    """An argument that is a list with values of the graph in it."""


class _Step(NamedTuple):
    """One call. The arguments that are `_Slot`s or `_SlotList`s are filled in each time."""

    function: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    open_arguments: list[int]
    open_keywords: list[str]
    result: Any  # a `_Slot`, None, or a list of such
    freed: list[int]  # the slots that no later step reads


class ExportedGraph:
    """A graph as a function from its inputs, weights included, to a list of its outputs."""

    def __init__(self, graph: Json, device: torch.device, in_bf16: bool = False) -> None:
        """Whatever the graph creates on the device on which it was traced goes to `device`.

        `in_bf16` is for its linear layers, except where the model has switched autocast off.
        """
        self._in_bf16 = in_bf16
        self._device = device
        self._slots: dict[str, _Slot] = {}
        self._size = 0  # how many slots there are
        for each in graph["inputs"]:
            self._define(each)
        self._inputs = self._size
        calls = list(self._distinct_steps(graph["nodes"]))
        self._outputs = _SlotList(map(self._argument, graph["outputs"]))
        # Freeing each value after its last use lets the next one reuse memory that is in the cache.
        self._steps: list[_Step] = []
        needed = set(_slots_in(self._outputs))
        for target, step in reversed(calls):
            if _has_effect(target) or needed.intersection(_slots_in([step.result])):
                read = set(_slots_in([*step.arguments, *step.keywords.values()]))
                self._steps.append(step._replace(freed=list(read - needed)))
                needed |= read
        self._steps.reverse()

    def narrow_inputs(self) -> set[int]:
        """Return the indices of the inputs that are only ever rounded to bf16."""
        narrow: list[int] = []
        wide = _slots_in(self._outputs)
        for step in self._steps:
            arguments = [*step.arguments, *step.keywords.values()]
            first_weight = 1 if step.function is _linear_in_bf16 else len(arguments)
            wide += _slots_in(arguments[:first_weight])
            narrow += _slots_in(arguments[first_weight:])
        return {slot for slot in narrow if slot < self._inputs} - set(wide)

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != self._inputs:
            raise ValueError(f"the graph takes {self._inputs} inputs, and not {len(inputs)}")
        values = [*inputs, *[None] * (self._size - self._inputs)]
        for function, arguments, keywords, open_arguments, open_keywords, to, freed in self._steps:
            arguments = arguments.copy()
            for index in open_arguments:
                slot = arguments[index]
                arguments[index] = values[slot] if type(slot) is _Slot else _filled(slot, values)
            if open_keywords:
                keywords = keywords | {x: _filled(keywords[x], values) for x in open_keywords}
            if type(to) is _Slot:
                values[to] = function(*arguments, **keywords)
            else:
                _store(to, function(*arguments, **keywords), values)
            for index in freed:
                values[index] = None
        return list(_filled(self._outputs, values))

    def _distinct_steps(self, nodes: list[Json]) -> Iterator[tuple[str, _Step]]:
        """Yield each node's target and step, but for those that repeat an earlier one.

        A model works out where its sequences' tokens lie anew for each use of them.
        """
        changing = _changing(nodes)
        results: dict[str, _Slot] = {}
        for node in nodes:
            target = node["target"]
            step = self._step(node)
            names = _names_in(node["outputs"])
            if type(step.result) is _Slot and changing.isdisjoint(_names_in_node(node)):
                call = repr([target, step.arguments, step.keywords])
                if call in results:
                    self._slots[names[0]] = results[call]
                    continue
                results[call] = step.result
            yield target, step

    def _step(self, node: Json) -> _Step:
        target = node["target"]
        arguments = []
        keywords = {}
        for each in node["inputs"]:
            if each.get("kind") == _BY_KEYWORD:
                keywords[each["name"]] = self._argument(each["arg"])
            else:
                arguments.append(self._argument(each["arg"]))
        results = list(map(self._define, node["outputs"]))
        # A region of the graph returns a list, even of one value.
        is_single = len(results) == 1 and target not in _REGIONS
        if target == _AUTOCAST:
            arguments[0] = self._device.type
        return _Step(
            _linear_in_bf16 if self._in_bf16 and target == _LINEAR else _function(target),
            arguments,
            keywords,
            [n for n, x in enumerate(arguments) if isinstance(x, _Slot | _SlotList)],
            [name for name, x in keywords.items() if isinstance(x, _Slot | _SlotList)],
            results[0] if is_single else results or None,
            [],
        )

    def _define(self, value: Json) -> Any:
        """Give a slot to an input or a result, or to each tensor of a list."""
        ((kind, content),) = value.items()
        if kind == "as_none":
            return None
        if kind == "as_tensors":
            return [self._define({"as_tensor": x}) for x in content]
        (name,) = _names_in(content)
        self._slots[name] = _Slot(self._size)
        self._size += 1
        return self._slots[name]

    def _argument(self, argument: Json) -> Any:
        ((kind, content),) = argument.items()
        match kind:
            case _ if kind in _LITERALS:
                return content
            case "as_none":
                return None
            case "as_float":
                return float(content)  # an infinite one is text
            case "as_floats":
                return list(map(float, content))
            case "as_tensor":
                return self._slots[content["name"]]
            case "as_name":
                return self._slots[content]
            case "as_tensors":
                return _SlotList(self._slots[x["name"]] for x in content)
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._argument(content)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return _SlotList(map(self._argument, content))
            case "as_scalar_type":
                return DTYPES[content]
            case "as_memory_format":
                return _MEMORY_FORMATS[content]
            case "as_layout":
                return _LAYOUTS[content]
            case "as_device":
                return self._device
            case "as_graph":
                return ExportedGraph(content["graph"], self._device)
        raise UnsupportedGraphError(f"an argument of the kind {kind!r:.60}")


def _filled(argument: Any, values: list[Any]) -> Any:
    if type(argument) is _SlotList:
        return [values[x] if type(x) is _Slot else x for x in argument]
    return values[argument]


def _store(to: Any, result: Any, values: list[Any]) -> None:
    if type(to) is _Slot:
        values[to] = result
    elif to is not None:
        for each, part in zip(to, result, strict=True):
            _store(each, part, values)


def _slots_in(arguments: Sequence[Any]) -> list[int]:
    slots: list[int] = []
    for each in arguments:
        if isinstance(each, list | _SlotList):
            slots += _slots_in(each)
        elif type(each) is _Slot:
            slots.append(each)
    return slots


def _names_in(value: Any) -> list[str]:
    """Return the names of the graph's values in an argument or a result, or in a list of them."""
    if isinstance(value, list):
        return [name for each in value for name in _names_in(each)]
    if not isinstance(value, dict) or "graph" in value:
        return []
    name = value.get("name", value.get("as_name"))
    return [name] if name else _names_in(list(value.values()))


def _names_in_node(node: Json) -> list[str]:
    return _names_in([*(each["arg"] for each in node["inputs"]), *node["outputs"]])


def _changing(nodes: list[Json]) -> set[str]:
    """Return the values that may be written to, or be random, and all that may share memory."""
    changing: set[str] = set()
    views = []  # each a result with what it may be a view of
    for node in nodes:
        aten = _aten_operator(node["target"])
        is_random = aten and torch.Tag.nondeterministic_seeded in aten.tags
        if node["target"] in _REGIONS or is_random or (aten and aten._schema.is_mutable):
            changing.update(_names_in_node(node))
        elif aten and (aten.is_view or aten._can_decompose()):  # as dropout returns its input
            views.append(set(_names_in_node(node)))
    while touched := [x for x in views if x & changing and not x <= changing]:
        changing.update(*touched)
    return changing


def _has_effect(target: str) -> bool:
    """Return whether a call is needed even if its result is not: it may write or raise."""
    aten = _aten_operator(target)
    if not aten:
        return target in _REGIONS
    return target != _TYPE_CHECK and (aten._schema.is_mutable or not aten._schema.returns)


def _aten_operator(target: str) -> Any:
    match target.split("."):
        case ["torch", "ops", "aten", name, overload] if name not in _FILE_OPERATORS:
            found = getattr(getattr(torch.ops.aten, name, None), overload, None)
            return found if isinstance(found, torch._ops.OpOverload) else None
    return None


def _function(target: str) -> Callable[..., Any]:
    aten = _aten_operator(target)
    function: Callable[..., Any] | None = _FUNCTIONS.get(target, aten and aten._op)
    if function is None:
        raise UnsupportedGraphError(f"the operator {target!r:.100}")
    return function


def _linear_in_bf16(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The result has the type that was traced. Under autocast, a later step might refuse it."""
    narrow_bias = None if bias is None else bias.bfloat16()
    return F.linear(values.bfloat16(), weight.bfloat16(), narrow_bias).to(values.dtype)


def _with_autocast(
    device: str, dtype: Any, enabled: bool, _: Any, graph: ExportedGraph, *inputs: Any
) -> list[Any]:
    if not (enabled or torch.is_autocast_enabled(device)):  # which spares a costly `with`
        return graph(*inputs)
    with torch.autocast(device, dtype, enabled, cache_enabled=False):
        return graph(*inputs)


def _without_gradients(_: bool, graph: ExportedGraph, *inputs: Any) -> list[Any]:
    return graph(*inputs)


def _either(condition: Any, then: ExportedGraph, otherwise: ExportedGraph, inputs: Any) -> Any:
    return (then if condition else otherwise)(*inputs)


_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
_REGIONS: dict[str, Callable[..., Any]] = {
    _AUTOCAST: _with_autocast,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _without_gradients,
    "torch.ops.higher_order.cond": _either,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _ON_SIZES.split()},
    "torch._sym_sqrt": math.sqrt,
    "math.trunc": math.trunc,
    # Python's bindings of the commonest operators parse their arguments faster than ATen's own.
    _LINEAR: F.linear,
    **{f"torch.ops.aten.{name}": getattr(torch, name.partition(".")[0]) for name in _BOUND.split()},
    **_REGIONS,
}
