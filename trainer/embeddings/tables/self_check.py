"""Checks that FBGEMM and Triton work on a device, by running one tiny kernel of each."""

import torch

from trainer.core.errors import RunError
from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.fbgemm import ops
from trainer.ops.gather import PADDING, take_rows
from trainer.ops.jagged import Bags


def check_fbgemm(device: torch.device) -> None:
    """Run a lookup on a CPU. A GPU uses only FBGEMM's operators on ids, so run one of those."""
    if device.type == "cpu":
        shape = ShardShape(2, RowLayout("sgd", 4))
        backend = FbgemmBackend([shape], [0], SparseOptimizerConfig(name="sgd"), device)
        backend.buffers.tensors(0)["weights"].fill_(1)
        bag = Bags(torch.tensor([0, 1]), torch.tensor([0, 2]))
        is_right = backend.look_up(bag)[0].tolist() == [[2] * 4]
    else:
        lengths = torch.tensor([1, 2], device=device)
        is_right = ops.asynchronous_complete_cumsum(lengths).tolist() == [0, 1, 3]
    if not is_right:
        raise RunError(f"FBGEMM gives a wrong sum on {device}")


def check_triton(gpu: torch.device) -> None:
    rows = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=gpu)
    indices = torch.tensor([1, PADDING, 0], device=gpu)
    with torch.cuda.device(gpu):
        taken = take_rows(rows, indices, None, torch.float32)
    if taken.tolist() != [[3, 4], [0, 0], [1, 2]]:
        raise RunError(f"A Triton kernel gives wrong rows on {gpu}")
