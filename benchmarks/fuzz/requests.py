"""Malformed requests, straight to the server's ASGI application.

An answer of 200 is checked: the body is read again by `bodies`, each single value is repeated for
every row, and those columns are scored by the run's checkpoint, or else by the export.
"""

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from random import Random
from typing import Any
from urllib.parse import parse_qsl, quote

import numpy as np
from starlette.types import Message

import shardline
from actors.serve.app import Service
from actors.serve.open_inference import HEADER_LENGTH
from actors.serve.settings import Settings
from actors.serve.tensors import TYPES
from benchmarks.fuzz import bodies
from benchmarks.fuzz.cases import REFUSED, RIGHT, Case, WrongOutcomeError
from benchmarks.fuzz.models import EXPORTS, RUNS, StoredModel
from benchmarks.fuzz.mutations import ODD_VALUES, mutate_bytes, mutate_json
from trainer.data.transforms.parsing.values import fold
from trainer.serving.export import Export, InputColumn

INFER = "/v2/models/model/infer"
JSON_LENGTH = HEADER_LENGTH.lower()
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Request:
    """An HTTP request. Its body is the `text` of its JSON, and then any `binary` tensors."""

    path: str
    text: bytes
    binary: bytes = b""
    query: str = ""
    headers: dict[str, str] = field(default_factory=dict)  # beyond the usual ones
    method: str = "POST"

    @property
    def body(self) -> bytes:
        return self.text + self.binary

    @property
    def all_headers(self) -> dict[str, str]:
        usual = {"content-type": "application/json", "content-length": str(len(self.body))}
        return usual | ({JSON_LENGTH: str(len(self.text))} if self.binary else {}) | self.headers


class Target:
    """A server for the new export of each of the `runs`, and for each of the stored `exports`."""

    def __init__(
        self,
        scratch: Path,
        runs: Sequence[StoredModel] = RUNS,
        exports: Sequence[StoredModel] = EXPORTS,
    ) -> None:
        self._servers = [_Server(run, run.exported(scratch), run.folder) for run in runs]
        self._servers += [_Server(x, x.folder / "export", x.folder / "export") for x in exports]
        for server in self._servers:
            for seed in range(4):
                if server.judge(server.good_request(Random(seed))) != RIGHT:
                    raise WrongOutcomeError(f"a good request to {server.name} is refused")

    def case(self, random: Random) -> Case:
        server = random.choice(self._servers)
        good = server.good_request(random)
        request, description = _mutated(random, good)
        return Case(f"{good.path} of {server.name}: {description}", lambda: server.judge(request))

    def close(self) -> None:
        for server in self._servers:
            server.close()


def _mutated(random: Random, request: Request) -> tuple[Request, str]:
    ways = {"json": 12, "bytes": 3, "binary": 6 * bool(request.binary), "header": 1, "query": 1}
    ways |= {"tensor": 4 * (request.path == INFER), "route": 1}
    (way,) = random.choices(list(ways), list(ways.values()))
    odd = f"{random.choice(ODD_VALUES)!a:.200}".strip("'")
    if way in ("json", "bytes"):
        text, description = (mutate_json if way == "json" else mutate_bytes)(random, request.text)
        return replace(request, text=text), description
    if way == "binary":
        binary, description = mutate_bytes(random, request.binary)
        return replace(request, binary=binary), f"in the tensors, {description}"
    if way == "tensor":
        message = json.loads(request.text)
        tensor = random.choice(message["inputs"])
        (size,) = tensor["shape"]
        shapes = [[1, size], [size, 1], [2, size // 2], [size, 1, 1], [], [0, size], [size, 0]]
        change = random.choice(
            [{"datatype": random.choice(list(TYPES))}, {"shape": random.choice(shapes)}]
        )
        tensor |= change
        return replace(request, text=json.dumps(message).encode()), f"{tensor['name']} has {change}"
    if way == "header":
        name = random.choice([JSON_LENGTH, JSON_LENGTH, "content-type", "content-encoding"])
        value = random.choice([odd, str(len(request.text) + random.randint(-2, 2)), "\xb2", "\xff"])
        return replace(request, headers={name: value}), f"the header {name}: {value!a}"
    if way == "query":
        option = random.choice(["top", "include_seen", "x"])
        query = f"{option}={random.choice([quote(odd), quote(odd), '%ff'])}"
        return replace(request, query=query), f"the query {query}"
    paths = ["/predict", "/recommend", INFER, f"/v2/models/model/versions/{odd}/infer", f"/{odd}"]
    method, path = random.choice(["POST", "POST", "PUT"]), random.choice(paths)
    return replace(request, method=method, path=path), f"{method} {path}"


class _Server:
    """One export's application, and the model that says what its answers should be."""

    def __init__(self, model: StoredModel, export: Path, reference: Path) -> None:
        self.name = model.name
        self._export = Export.open(export)
        self._reference: Any = shardline.load(reference, device="cpu")
        self._columns = {fold(x.name): x for x in self._export.columns}
        self._rows = model.rows.select([x.name for x in self._export.columns]).to_pylist()
        self._loop = asyncio.new_event_loop()
        self._service = Service(Settings(location=str(export)), token=None)
        self._service.start()
        self._service.updater.wait_for_first_version()

    def close(self) -> None:
        self._service.close()
        self._loop.close()

    def good_request(self, random: Random) -> Request:
        """Return a few rows, or else one user's values and a few candidates'."""
        rows = random.sample(self._rows, random.choice([1, 2, 3, 8]))
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if random.random() < 0.5:
            # A list goes with its weights or times, so all are given once or none.
            once = [x.name for x in self._export.columns if x.is_list]
            columns |= {name: columns[name][:1] for name in (*once, random.choice(list(columns)))}
        options = {"top": 3, "include_seen": random.random() < 0.5} if self._retrieves else {}
        if random.random() < 0.5:
            return Request(INFER, *bodies.as_tensors(random, columns, options))
        body = bodies.as_json(columns | {name: [x] for name, x in options.items()})
        return Request("/recommend" if self._retrieves else "/predict", body)

    def judge(self, request: Request) -> str:
        log = BufferingHandler(100)
        logging.getLogger("shardline.serve").addHandler(log)
        try:
            status, headers, body = self._loop.run_until_complete(self._answer(request))
        finally:
            logging.getLogger("shardline.serve").removeHandler(log)
        for record in log.buffer:
            if record.exc_info and record.exc_info[1]:
                raise record.exc_info[1]
        if 400 <= status < 500 and json.loads(body)["error"]:
            return REFUSED
        if status != 200:
            raise WrongOutcomeError(f"the status is {status}")
        if request.path.endswith("/infer"):
            length = request.all_headers.get(JSON_LENGTH)
            columns, options = bodies.from_tensors(request.body, length, "inputs")
            found, _ = bodies.from_tensors(body, headers.get(JSON_LENGTH), "outputs")
        else:
            columns = bodies.from_json(request.body)
            options = {key: columns[key][0] for key in ("top", "include_seen") if key in columns}
            options |= parse_qsl(request.query)
            found = json.loads(body)
        for name, values in self._expected(columns, options).items():
            if not _is_close(found[name], values):
                raise WrongOutcomeError(f"other results\n{name}: {found[name]}, not {values}")
        return RIGHT

    @property
    def _retrieves(self) -> bool:
        return self._export.is_retrieval

    async def _answer(self, request: Request) -> tuple[int, dict[str, str], bytes]:
        headers = [(k.encode(), v.encode("latin-1")) for k, v in request.all_headers.items()]
        scope = {"type": "http", "method": request.method, "path": request.path}
        sent: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": request.body}

        async def send(message: Message) -> None:
            sent.append(message)

        scope_with_headers = {**scope, "query_string": request.query.encode(), "headers": headers}
        await self._service.app(scope_with_headers, receive, send)
        start, body = sent
        return start["status"], {k.decode(): v.decode() for k, v in start["headers"]}, body["body"]

    def _expected(self, given: bodies.Columns, options: dict[str, Any]) -> bodies.Columns:
        columns = {}
        for name, values in given.items():
            if column := self._columns.get(fold(name)):
                values = [_row(x, column) if isinstance(x, tuple) else x for x in values]
                columns[name] = _widened(values, str if column.role == "id" else float)
        rows = max({len(x) for x in columns.values()} - {1}, default=1)
        columns = {name: x * rows if len(x) == 1 else x for name, x in columns.items()}
        if not self._retrieves:
            return dict(self._reference.predict(columns).to_pydict())
        top = int(float(options.get("top", 10)))
        include_seen = str(options.get("include_seen")).lower() in ("true", "1")
        return dict(self._reference.recommend(columns, top, include_seen=include_seen).to_pydict())


def _row(elements: tuple[Any, ...], column: InputColumn) -> Any:
    """In the shape [rows, 1], a row is a list only in a column of lists that were not joined."""
    is_joined = column.separator and all(type(x) is str or x is None for x in elements)
    return elements[0] if len(elements) == 1 and (is_joined or not column.is_list) else [*elements]


def _widened(values: list[Any], kind: type) -> list[Any]:
    """Make integers text, which is the same id, or floats, if no other type would hold them all."""
    flat = [x for row in values for x in (row if isinstance(row, list) else [row])]
    is_beyond_int64 = any(type(x) is int and not -(2**63) <= x < 2**63 for x in flat)
    if not (is_beyond_int64 or (kind is str and str in map(type, flat))):
        return values

    def converted(x: Any) -> Any:
        return list(map(converted, x)) if type(x) is list else kind(x) if type(x) is int else x

    return list(map(converted, values))


def _is_close(found: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        padding = found[len(expected) :]  # a tensor's scores have zeros beyond a short list
        is_same = len(found) >= len(expected) and all(map(_is_close, found, expected))
        return is_same and not any(padding)
    if isinstance(expected, float) and found is not None:
        return bool(np.isclose(found, expected, TOLERANCE, TOLERANCE))
    return bool(found == expected)
