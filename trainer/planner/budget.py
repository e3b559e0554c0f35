"""How much memory a plan may use. It goes by the machines' whole memory, never by what is free."""

from collections.abc import Sequence

from trainer.embeddings.plan import Machine
from trainer.planner.memory_model import Footprint

# Of a device's memory, or of a node's RAM. The rest is for libraries, and for what is wasted.
USABLE_SHARE = 0.85
# Of a node's RAM, unless `storage.host_gb` says otherwise. A CPU's tables and steps take RAM too.
HOST_SHARE = {"cuda": 0.7, "cpu": 0.5}
# Of a node's RAM, for snapshots: unless `checkpoint.buffer_gb` says otherwise, and at most.
BUFFER_SHARE = {"cuda": 0.1, "cpu": 0.02}
MAX_BUFFER_SHARE = 0.4
LEAST_USEFUL_BUFFER = 2**25  # bytes for each worker; less makes needlessly small chunks


class Budget:
    def __init__(self, footprint: Footprint, machines: Sequence[Machine]) -> None:
        self.footprint = footprint
        self.machines = machines
        self.step = footprint.step()
        # Each worker's bytes for tables and caches on its device.
        self.room = int(USABLE_SHARE * min(machine.memory for machine in machines)) - self.step
        self.nodes: dict[str, list[int]] = {}  # and their workers
        for worker, machine in enumerate(machines):
            self.nodes.setdefault(machine.node, []).append(worker)

    def buffer(self, node: str) -> int:
        """Return the most that a node's snapshots take, which is no use beyond two full saves."""
        machine = self.machines[self.nodes[node][0]]
        config = self.footprint.config
        asked = config.checkpoint.buffer_gb
        wanted = asked * 1e9 if asked else BUFFER_SHARE[machine.device] * machine.node_memory
        saves = 2 * (sum(map(self.footprint.table, config.tables)) + self.step)
        useful = max(saves, LEAST_USEFUL_BUFFER * len(self.nodes[node]))
        return int(min(wanted, useful, MAX_BUFFER_SHARE * machine.node_memory))

    def spare_ram(self, node: str, resident: list[str]) -> int:
        """Return the most that a node's tiers could take, beside these tables on the devices."""
        workers = self.nodes[node]
        spare = USABLE_SHARE * self.machines[workers[0]].node_memory - self.buffer(node)
        if not self.footprint.on_gpu:
            tables = sum(map(self.footprint.table, resident)) / len(self.machines)
            spare -= len(workers) * (self.step + tables)
        return max(int(spare), 0)

    def host(self, node: str, resident: list[str]) -> int:
        """Return what they may take."""
        machine = self.machines[self.nodes[node][0]]
        asked = self.footprint.config.storage.host_gb
        wanted = asked * 1e9 if asked else HOST_SHARE[machine.device] * machine.node_memory
        return int(min(wanted, self.spare_ram(node, resident)))
