"""Two ways to swap a step's missed rows between a GPU's cache and host memory.

python -m benchmarks.bus
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops import swap_gpu
from trainer.runtime.host_memory import HostMemory

RECORD = RowLayout("rowwise_adagrad", 128)
STEPS = 10
WINDOWS = 5
PRODUCTS, SIDE = 14, 4096  # about as long as dcn's dense pass


def swap_through_the_host(
    records: Tensor, parts: list[Tensor], slots: Tensor, places: Tensor, pads: Tensor
) -> None:
    """Send the count to the host, gather there on all threads, and move both ways by DMA."""
    count = int(places.count_nonzero())
    slots, on_host, (coming, going) = slots[:count], places[:count].cpu(), pads[:, :count]
    rows = torch.empty(count, RECORD.floats, device=slots.device)
    views = RECORD.split(rows).values()
    for part, view in zip(parts, views, strict=True):
        view.copy_(part[slots])
    going.copy_(rows, non_blocking=True)
    gone = torch.cuda.current_stream().record_event()
    torch.index_select(records, 0, on_host, out=coming)
    rows.copy_(coming, non_blocking=True)
    for part, view in zip(parts, views, strict=True):
        part[slots] = view
    gone.synchronize()
    records.index_copy_(0, on_host, going)


def milliseconds(swap: Callable[[int], None] | None, products: int) -> float:
    """Return the time of a step that swaps on one stream, and multiplies matrices on another."""
    matrix = torch.randn(SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    stream = torch.cuda.Stream()
    windows = []
    for _ in range(WINDOWS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for step in range(STEPS):
            for _ in range(products):
                matrix @ matrix
            if swap:
                with stream:
                    swap(step)
        torch.cuda.synchronize()
        windows.append(1000 * (time.perf_counter() - start) / STEPS)
    return median(windows[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=50_000_000)
    parser.add_argument("--missed", type=int, default=131_072)
    options = parser.parse_args()
    stored = options.stored
    missed = options.missed
    device = torch.device("cuda:0")

    memory = HostMemory(stored, RECORD.floats, device)
    memory.pin(stored)
    parts = [torch.zeros(stored // 10, floats, device=device) for floats in RECORD.parts.values()]
    pads = torch.empty(2, missed, RECORD.floats, pin_memory=True)

    def distinct(end: int) -> Tensor:
        """As in training, only the device knows how much of the list is padding."""
        chosen = torch.randperm(end - 1, device=device)[:missed] + 1
        return torch.nn.functional.pad(chosen, (0, 8 * missed))

    moves = [(distinct(len(parts[0])), distinct(stored)) for _ in range(STEPS)]
    ways: dict[str, Callable[[int], None]] = {
        "Triton kernel on pinned memory": lambda step: swap_gpu.swap(
            memory.records, parts, moves[step][0], swap_gpu.route(stored, *[moves[step][1]] * 2)
        ),
        f"count to host, gather on {torch.get_num_threads()} threads, DMA": lambda step: (
            swap_through_the_host(memory.records, parts, *moves[step], pads)
        ),
    }
    print(f"{torch.cuda.get_device_name()}: {missed:,} rows each way, among {stored:,}.\n")
    print(f"| | alone, ms | beside {milliseconds(None, PRODUCTS):.2f} ms of matrix products |")
    print("|---|---|---|")
    for name, swap in ways.items():
        print(f"| {name} | {milliseconds(swap, 0):.2f} | {milliseconds(swap, PRODUCTS):.2f} |")


if __name__ == "__main__":
    main()
