"""The doctor's checks that need torch or Ray. Each prints what it has found, or fails."""

import sys

from trainer.config import ClusterConfig
from trainer.errors import RunError, UserError


def kernels() -> str:
    """Look a bag up with FBGEMM, on each device that training would use."""
    import torch

    from trainer.embeddings.kernel import Bags, Kernel
    from trainer.embeddings.record import Record
    from trainer.optimizer_config import SparseOptimizerConfig

    gpus = [torch.device("cuda", n) for n in range(torch.cuda.device_count())]
    for device in gpus or [torch.device("cpu")]:
        kernel = Kernel([(2, Record("sgd", 4))], [0], SparseOptimizerConfig(name="sgd"), device)
        kernel.tensors(0)["weights"].fill_(1)
        bag = Bags(*torch.tensor([[0, 1], [0, 2]], device=device).clone())
        if kernel.look_up(bag)[0].tolist() != [[2] * 4]:
            raise RunError(f"FBGEMM gives a wrong sum on {device}")
    names = ", ".join(dict.fromkeys(map(torch.cuda.get_device_name, gpus)))
    return f"FBGEMM works on {f'{len(gpus)} of {names}' if gpus else 'the CPU'}"


def ray(address: str) -> str:
    """Start a worker, as a run would."""
    import ray

    from actors import cluster, placement
    from actors.group import start_workers

    cluster.check_working_directory()
    config = ClusterConfig(address=address or None, workers=1)
    with cluster.connect(config, ("--address", "workers")) as embedded:
        nodes, gpus = sum(node["Alive"] for node in ray.nodes()), cluster.gpus()
        with start_workers(placement.resolve(config, gpus), embedded, recovering=False) as workers:
            workers.describe(".")
    where = "an embedded cluster" if embedded else f"a cluster of {nodes} nodes"
    return f"a worker starts on {where}, with {gpus} GPUs"


if __name__ == "__main__":
    try:
        print(kernels() if sys.argv[1] == "kernels" else ray(sys.argv[2]))
    except (UserError, RunError) as error:
        sys.exit(" ".join(str(error).split()))
