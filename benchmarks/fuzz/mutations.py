"""Random changes to bytes and to JSON. Each returns the result, and says what it has done."""

import copy
import json
import math
from collections.abc import Iterator
from random import Random
from typing import Any

INTEGERS = [0, 1, -1, 2, 7, 255, 2**16, 2**24, 2**31 - 1, 2**31, -(2**31), 2**40, 2**53 + 1]
INTEGERS += [2**63 - 1, 2**63, -(2**63), 2**64, 10**30, 10**400]
FLOATS = [0.0, -0.0, 0.5, -1.5, 1e-320, 3e38, 1e39, 1e308, -1e308, math.inf, math.nan]
TEXTS = ["", " ", "x", "7", "-1", "1e999", "nan", "0x", "a|b", "1|2|", "|", "5:0.5", "a.b", "[1, 2"]
TEXTS += ["../x", ".", "\0", "\n", "é", "\U0001f600", "\ud800", "9" * 30, "x" * 5000, "1|" * 3000]
SHAPES: list[object] = [None, True, False, [], {}, [[]], [None], [0], [[0, 1]], [[[1]]], {"x": 1}]
SHAPES += [[1, "a"]]
ODD_VALUES = [*INTEGERS, *FLOATS, *TEXTS, *SHAPES]
DEEP = 100_000  # levels of nesting, far beyond Python's limit on recursion

_Place = tuple[Any, Any, str]  # a list or a dict, an index or a key in it, and the path to that


def mutate_bytes(random: Random, data: bytes) -> tuple[bytes, str]:
    """Do what a bad disk or an interrupted copy might."""
    # Headers lie at the start, and the directories of zip and Parquet files at the end.
    near = min(len(data), 400)
    anywhere = random.randrange(len(data) or 1)
    edge = random.randrange(near or 1)
    at = random.choice([anywhere, anywhere, edge, max(len(data) - 1 - edge, 0)])
    size = random.choice([1, 2, 4, 8, 64, 4096])
    old = data[at : at + size]
    rest = data[at + size :]
    bit = 1 << random.randrange(8)
    tails = {
        "flip a bit": bytes(x ^ bit for x in old[:1]) + data[at + 1 :],
        "zero": bytes(len(old)) + rest,
        "fill with ones": b"\xff" * len(old) + rest,
        "scramble": random.randbytes(len(old)) + rest,
        "cut off": b"",
        "take out": rest,
        "repeat": old + old + rest,
        "append": old + rest + random.randbytes(size),
    }
    kind = random.choice([*tails, "flip a bit", "flip a bit"])
    return data[:at] + tails[kind], f"{kind} at byte {at}, size {size}"


def mutate_json(random: Random, text: bytes) -> tuple[bytes, str]:
    """Change one value or key of a JSON text, which stays JSON as Python reads it."""
    root = [json.loads(text)]
    places = list(_places(root, ""))
    # Half of the time all depths are equally likely, or large branches would take most cases.
    depth = random.choice(sorted({path.count("/") for *_, path in places}))
    level = [place for place in places if place[2].count("/") == depth]
    parent, key, path = random.choice(random.choice([places, level]))
    old = parent[key]
    kind = random.choices(["set", "remove", "repeat", "move", "nest"], [16, 3, 1, 1, 0.2])[0]
    if kind == "nest":
        parent[key] = marker = "the place to nest"
        nested = json.dumps(root[0]).replace(f'"{marker}"', "[" * DEEP + "]" * DEEP)
        return nested.encode(), f"nest {path} deeply"
    if kind == "set" or parent is root:
        parent[key] = _replacement(random, old, [x[name] for x, name, _ in places])
        return json.dumps(root[0]).encode(), f"set {path} to {parent[key]!a:.60}"
    if kind != "repeat":
        del parent[key]
    if kind != "remove" and isinstance(parent, list):
        parent.insert(random.randint(0, len(parent)), old)
    elif kind != "remove":
        parent[random.choice([key, key.upper(), f"{key}x"])] = old
    return json.dumps(root[0]).encode(), f"{kind} {path}"


def _places(branch: Any, path: str) -> Iterator[_Place]:
    if isinstance(branch, dict | list):
        for key in branch if isinstance(branch, dict) else range(len(branch)):
            own = f"{path}/{str(key).replace('/', '.')}"
            yield branch, key, own
            yield from _places(branch[key], own)


def _replacement(random: Random, old: Any, others: list[Any]) -> Any:
    """Prefer a value of the same type, which gets past the first checks."""
    similar: list[Any] = []
    if isinstance(old, bool):
        similar = [not old]
    elif isinstance(old, int):
        similar = random.choice([[old + 1, old - 1, 2 * old, old // 2, -old], INTEGERS])
    elif isinstance(old, float):
        similar = [2 * old, -old, *FLOATS]
    elif isinstance(old, str):
        similar = [old[:-1], old.upper(), old + old, *TEXTS]
    elif isinstance(old, list):
        similar = [old[:-1], old[:1], old[::-1], old + old, [old]]
    borrowed = [x for x in others if type(x) is type(old)]
    choices = random.choice([similar or ODD_VALUES, similar or ODD_VALUES, borrowed, ODD_VALUES])
    return copy.deepcopy(random.choice(choices))
