"""Captures a model's compiled passes as one CUDA graph.

A built-in model must be capturable. A user's model that is not runs eagerly, with a warning.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from trainer.models.config import ModelSpec, OwnModelConfig
from trainer.models.custom import gist
from trainer.runtime.cuda_graph import Graph

Passes = Callable[..., Sequence[Tensor]]


def capture(
    passes: Passes, blank: Sequence[Tensor], model: nn.Module, spec: ModelSpec
) -> tuple[Graph | None, str | None]:
    """Capture `passes` on the example inputs `blank`.

    Returns the graph and None or, if a user's model cannot be captured, None and a warning.
    """
    if not isinstance(spec.model, OwnModelConfig):
        return Graph(passes, blank), None
    before = [tensor.clone() for tensor in state_of(model)]
    try:
        _check_capturable(passes, blank, model)
        return Graph(passes, blank), None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return None, (
            f"{spec.model.name} cannot be compiled or captured as a CUDA graph, so it runs "
            f"eagerly, which is slower. {gist(error)}"
        )
    finally:
        for tensor, saved in zip(state_of(model), before, strict=False):
            tensor.copy_(saved)  # the blank batches must leave no trace


def state_of(model: nn.Module) -> list[Tensor]:
    return [tensor.data for tensor in (*model.parameters(), *model.buffers())]


def _check_capturable(passes: Passes, blank: Sequence[Tensor], model: nn.Module) -> None:
    """Raise if the passes synchronise with the host, or do what a replay would not repeat.

    This comes first, as a failed capture leaves torch's allocator and random generator unusable.
    """
    before = state_of(model)
    passes(*blank)
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            passes(*blank)
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    if [x.data_ptr() for x in state_of(model)] != [x.data_ptr() for x in before]:
        raise RuntimeError("it replaces a buffer or a weight. Change that in place, with copy_.")
