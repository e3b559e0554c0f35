"""The doctor's checks that need torch or Ray, and so may crash or hang.

`checks.probe` runs this module as a child process, with the argument `kernels`, or `cluster` and a
`Trial` as JSON. It prints each finding as a JSON line: [topic, level, text, remedy].
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from launch.doctor.checks import Finding, Trial
from trainer.core.errors import RunError, UserError
from trainer.core.formatting import format_bytes
from trainer.core.sections.cluster import ClusterConfig
from trainer.runtime import gpus

if TYPE_CHECKING:
    from actors.cluster.connection import Embedded
    from actors.train.checkup import Examiners

STORE_SECONDS = 10  # how long to retry an object store that does not answer
EXCHANGE_SECONDS = 120

_NETWORK_REMEDY = (
    "Open all ports between the nodes. If they have several networks, name one in "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
)
_FOLDER_REMEDY = "Choose a folder that all nodes share, or an s3:// URI that they all may use."


def kernels() -> Iterator[tuple[str, Finding]]:
    """Launch FBGEMM's and Triton's kernels, on each device that training would use."""
    import torch

    from trainer.embeddings.tables.self_check import check_fbgemm, check_triton

    usable = gpus.survey().usable
    if not usable:
        check_fbgemm(torch.device("cpu"))
        yield "Kernels", Finding("ok", "FBGEMM works on the CPU")
        return
    can_build = not gpus.missing_build_tool()  # the doctor has named that fault already
    for gpu in usable:
        device = torch.device("cuda", gpu.index)
        check_fbgemm(device)
        if can_build:
            check_triton(device)
    works = "FBGEMM and Triton work" if can_build else "FBGEMM works"
    yield "Kernels", Finding("ok", f"{works} on {_counted([gpu.name for gpu in usable])}")


def cluster(trial: Trial) -> Iterator[tuple[str, Finding]]:
    """Start workers as a run would, and have them try the run folder and their network."""
    from actors.cluster import connection

    connection.check_working_directory()
    config = ClusterConfig(
        address=trial.address,
        workers=trial.workers,
        device=trial.device,
        gpus_per_worker=trial.gpus_per_worker,
        timeout_seconds=EXCHANGE_SECONDS,
    )
    with connection.connect(config, ("--address", "--workers")) as embedded:
        try:
            yield from _check_workers(config, embedded, trial)
        except UserError as error:  # Ray has answered, and the message has its own remedy
            yield "Ray", Finding("fault", _one_line(error))


def _check_workers(
    config: ClusterConfig, embedded: "Embedded | None", trial: Trial
) -> Iterator[tuple[str, Finding]]:
    from actors.cluster import placement
    from actors.train.checkup import start_examiners

    def warn(text: str) -> None:
        _report("Ray", Finding("warning", text))

    config = placement.resolve_on_cluster(config, warn)
    with start_examiners(config, embedded) as examiners:
        devices = examiners.check_kernels()
        who = "a worker starts" if trial.workers == 1 else f"{trial.workers} workers start"
        nodes = f"{examiners.nodes} node{'s' if examiners.nodes > 1 else ''}"
        where = "an embedded cluster" if embedded else f"{nodes} of the cluster"
        on = ", ".join(dict.fromkeys(devices))
        yield "Ray", Finding("ok", f"{who} on {where}, and kernels work on {on}")
        if trial.folder:
            yield "Folder", _check_folder(examiners, trial.folder)
        elif trial.workers > 1 and not embedded:
            yield "Folder", Finding("warning", "is not checked", "Give --dir the run folder.")
        if trial.workers > 1:
            yield from (("Network", finding) for finding in _check_network(examiners))


def _check_folder(examiners: "Examiners", location: str) -> Finding:
    """Check that all workers see the same folder, and can read and write it."""
    from actors.tracking.run_folder import lasting
    from trainer.io.folder import Folder, reason

    folder = Folder(lasting(location), STORE_SECONDS)
    try:
        faults = examiners.try_folder(folder)
    except OSError as error:
        faults = [f"this machine cannot write to it: {reason(error)}"]
    if faults:
        return Finding("fault", f"{folder}: {'; '.join(faults)}", _FOLDER_REMEDY)
    return Finding("ok", f"every worker's node reads and writes the same {folder}")


def _check_network(examiners: "Examiners") -> Iterator[Finding]:
    """Check and time the collectives between the workers, and name their transport."""
    try:
        timings, transports = examiners.exchange()
    except RunError as error:
        yield Finding("fault", _one_line(error), _NETWORK_REMEDY)
        return
    for timing in timings:
        yield Finding(
            "ok",
            f"{timing.name} of {format_bytes(timing.bytes)} is right, at a bus bandwidth of "
            f"{format_bytes(timing.bus_bandwidth)}/s "
            f"(algorithm {format_bytes(timing.algorithm_bandwidth)}/s)",
        )
    if transports:
        yield Finding("ok", f"the transport is {'; '.join(transports)}")
    else:
        yield Finding("warning", "NCCL's log names no transport")


def _counted(names: list[str]) -> str:
    return ", ".join(f"{count} of {name}" for name, count in Counter(names).items())


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _report(topic: str, finding: Finding) -> None:
    print(json.dumps([topic, *finding]), flush=True)


def main() -> None:
    probe, *arguments = sys.argv[1:]
    findings = kernels() if probe == "kernels" else cluster(Trial(*json.loads(arguments[0])))
    try:
        for topic, finding in findings:
            _report(topic, finding)
    except (UserError, RunError) as error:
        sys.exit(_one_line(error))  # the doctor shows only the last line of stderr


if __name__ == "__main__":
    main()
