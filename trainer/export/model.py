"""The dense model as a `torch.export` program, for any batch size.

Of a retrieval model, that is the query tower, which takes only the inputs of the query's side.
"""

import io
import zipfile
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoint.reader import CheckpointReader
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.models.build import blank_batch, build_model, logits_of, shapes_of
from trainer.models.config import ModelSpec, OwnModelConfig
from trainer.models.custom import gist
from trainer.models.interface import as_inputs
from trainer.models.towers import Tower
from trainer.ops.sequences import LEAST_TOKENS
from trainer.serving.graph import UnsupportedGraphError
from trainer.serving.program import Program
from trainer.serving.tables import CPU

TRACED_BATCH = 7  # torch would take 0 or 1 for a constant


class _Flat(nn.Module):
    """Takes plain tensors, so that loading the program needs no class of ours."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.model = model
        shapes = shapes_of(spec)
        self.shapes = shapes.query or shapes
        self._spec = replace(spec, dense_sides=((0, self.shapes.dense, False),))
        self._tower: Tower | None = "query" if spec.retrieval else None

    def forward(self, *batch: Tensor) -> Tensor:
        dense, pooled, *rest = batch
        inputs = as_inputs(self.shapes, dense, pooled, rest)
        return logits_of(self.model, inputs, self._spec, self._tower)


class DenseProgram:
    """A config's dense model, traced once. It is then written with any checkpoint's weights."""

    def __init__(self, config: Config) -> None:
        spec = config.model_spec
        flat = _Flat(build_model(spec), spec).eval().requires_grad_(False)
        shapes = flat.shapes
        batch = blank_batch(shapes, TRACED_BATCH)
        # A user's model is promised sequences of their full length.
        self._trims = bool(shapes.sequences) and not isinstance(config.model, OwnModelConfig)
        rows = {0: torch.export.Dim("batch")}
        free: list[dict[int, Any]] = [rows] * len(batch)
        for n, x in enumerate(batch[2:] if self._trims else (), 2):
            if x.dim() > 1 and x.shape[1] > LEAST_TOKENS:
                free[n] = rows | {1: torch.export.Dim.DYNAMIC}
        try:
            # On a failure, torch prints the whole graph so far.
            with redirect_stderr(io.StringIO()), torch.no_grad():
                program = torch.export.export(flat, (*batch,), dynamic_shapes=(tuple(free),))
                program.module()(*blank_batch(shapes, 1))  # a batch of one must work too
        except Exception as error:
            if not isinstance(config.model, OwnModelConfig):
                raise
            raise UserError(
                f"{config.model.name} cannot go through torch.export with a free batch size. It "
                "must not branch on a tensor's values or squeeze a batch of one, and must take the "
                f"batch size as x.shape[0], not as len(x). {gist(error)}"
            ) from None
        program.example_inputs = None  # they would be pickled
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it has local paths, and the user's code
        self._program = program
        self.refusal: UserError | None = None  # what `shardline.load` would say, if it says no
        if isinstance(config.model, OwnModelConfig):
            try:
                Program.of(zipfile.ZipFile(self._archive()), CPU, in_bf16=False, like=None)
            except UnsupportedGraphError as error:
                self.refusal = error.refusal(config.model.name)

        names = ["dense", "pooled"]
        names += [f"sequence:{name}" for name in shapes.sequences]
        names += [f"length:{name}" for name in shapes.sequences]
        names += [f"times:{name}" for name in shapes.times]
        self._inputs = [
            {"name": name, "shape": [None, *x.shape[1:]], "dtype": str(x.dtype).split(".")[1]}
            for name, x in zip(names, batch, strict=True)
        ]

    def write(self, saved: CheckpointReader, path: Path) -> dict[str, Any]:
        """Write the program with this checkpoint's weights. Return the spec's entry for it."""
        weights = saved.model().state_dict(prefix="model.")
        for name, tensor in self._program.state_dict.items():
            tensor.data.copy_(weights[name])
        path.write_bytes(self._archive().getbuffer())  # torch's writer would hide why it has failed
        return {"inputs": self._inputs} | ({"trims": True} if self._trims else {})

    def _archive(self) -> io.BytesIO:
        file = io.BytesIO()
        torch.export.save(self._program, file)
        return file
