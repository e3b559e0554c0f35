"""Reads an export's `model.pt2`: a zip archive with the graph as JSON, and the weights' bytes."""

import json
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import UserError
from trainer.serving.graph import DTYPES, ExportedGraph, Json, UnsupportedGraphError
from trainer.serving.spec import refusing_damage

SCHEMA_VERSION = 8  # of torch's JSON; it rises when an older reader would misread
PREFIX = "model."  # what the program's names of the weights have before the model's own

_WEIGHT_KINDS = ("parameter", "buffer", "tensor_constant")
# torch calls a size that only a tensor's values tell u0, u1 and so on.
_READS_VALUES = re.compile(
    rb"Symbol\('z?uf?\d|higher_order\.cond|aten\.(item|_local_scalar_dense)\."
)


@dataclass(frozen=True)
class Program:
    """A dense model on one device. It is a pure function, so several threads may call it."""

    graph: ExportedGraph
    text: bytes  # the graph's JSON, by which another file is known to have the same one
    names: tuple[str, ...]  # of the weights, in the order in which the graph takes them
    trained: frozenset[str]  # those that the model's state dict has; the others are constants
    weights: tuple[Tensor, ...]

    @classmethod
    def read(cls, path: Path, device: torch.device, in_bf16: bool, like: "Program | None") -> Self:
        """Read a file, and share the graph of `like` if it is the same. That must be read alike."""
        damage = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError
        try:
            with refusing_damage(path, *damage), zipfile.ZipFile(path) as archive:
                return cls.of(archive, device, in_bf16, like)
        except UnsupportedGraphError as error:
            raise error.refusal(str(path)) from None

    @classmethod
    def of(
        cls, archive: zipfile.ZipFile, device: torch.device, in_bf16: bool, like: "Program | None"
    ) -> Self:
        """Like `read`, but what is wrong with the archive is not put into words for a user."""
        root = archive.namelist()[0].partition("/")[0]

        def read(name: str) -> bytes:
            return archive.read(f"{root}/{name}")

        trained = _tensors(read, "weights")
        tensors = _tensors(read, "constants") | trained
        text = read("models/model.json")
        if like and like.text == text:
            graph, names = like.graph, like.names
        else:
            graph, names = _parsed(json.loads(text), device, in_bf16)
        narrow = graph.narrow_inputs()
        weights = tuple(
            tensors[name].to(device, torch.bfloat16 if n in narrow else None)
            for n, name in enumerate(names)
        )
        return cls(graph, text, names, frozenset(trained), weights)

    @property
    def reads_values(self) -> bool:
        """Whether its shapes or branches depend on tensors' values, as a CUDA graph's cannot."""
        return bool(_READS_VALUES.search(self.text))

    def with_weights(self, state: Mapping[str, Tensor]) -> Self:
        """Return the program with a copy of a model's state dict."""
        weights = []
        for name, old in zip(self.names, self.weights, strict=True):
            if name not in self.trained:
                weights.append(old)
                continue
            new = state.get(name.removeprefix(PREFIX))
            if new is None or new.shape != old.shape:
                raise UserError(
                    f"The update does not fit the export. For {name.removeprefix(PREFIX)}, it has "
                    f"{'none' if new is None else list(new.shape)} and not {list(old.shape)}."
                )
            weights.append(torch.empty_like(old).copy_(new.detach()))
        return replace(self, weights=tuple(weights))

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the logits [batch, outputs] or the query vectors [batch, width]."""
        logits: Tensor = self.graph(*self.weights, *inputs)[0]
        return logits


def _parsed(
    model: Json, device: torch.device, in_bf16: bool
) -> tuple[ExportedGraph, tuple[str, ...]]:
    """Return the graph, and the names of the weights that it takes before the batch."""
    if (version := model["schema_version"]["major"]) != SCHEMA_VERSION:
        raise UnsupportedGraphError(f"version {version} of torch's format")
    module = model["graph_module"]
    names = []
    for each in module["signature"]["input_specs"]:
        ((kind, entry),) = each.items()
        if kind in _WEIGHT_KINDS:
            names.append(entry[f"{kind}_name"])
        elif kind != "user_input":
            raise UnsupportedGraphError(f"an input of the kind {kind!r:.60}")
    return ExportedGraph(module["graph"], device, in_bf16), tuple(names)


def _tensors(read: Callable[[str], bytes], kind: str) -> dict[str, Tensor]:
    """Return the archive's `weights` or `constants`. Tied ones share their memory."""
    files: dict[str, Tensor] = {}
    tensors = {}
    for name, entry in json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise UnsupportedGraphError(f"a pickle for {name!r:.100}")
        file = entry["path_name"]
        if file not in files:
            data = np.frombuffer(read(f"data/{kind}/{file}"), np.uint8)
            files[file] = torch.empty(len(data), dtype=torch.uint8)  # aligned, and writable
            files[file].numpy()[:] = data
        meta = entry["tensor_meta"]
        sizes, strides = ([x["as_int"] for x in meta[key]] for key in ("sizes", "strides"))
        flat = files[file].view(DTYPES[meta["dtype"]])
        tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return tensors
