"""How much device memory and RAM a plan may use.

It goes by the machines' total memory, never by what is free, so that a plan is reproducible.
"""

from collections.abc import Sequence

from trainer.embeddings.plan import Machine
from trainer.planner.memory_model import Footprint

# Of a device's memory, or of a node's RAM. The rest is for libraries and fragmentation.
USABLE_SHARE = 0.85
# Of a node's RAM, for the host and disk tiers, unless `storage.host_gb` is set. It is lower on CPU,
# where the device's tables and the steps take RAM too.
HOST_SHARE = {"cuda": 0.7, "cpu": 0.5}
# Of a node's RAM, for staging checkpoints, unless `checkpoint.buffer_gb` is set.
BUFFER_SHARE = {"cuda": 0.1, "cpu": 0.02}
MAX_BUFFER_SHARE = 0.4  # even if it is set
LEAST_USEFUL_BUFFER = 2**25  # bytes for each worker; less makes needlessly small chunks


class Budget:
    """The bytes that tables, caches and checkpoint buffers may take on these machines.

    `resident` always names the tables that stay on the devices, which on CPU take RAM.
    """

    def __init__(self, footprint: Footprint, machines: Sequence[Machine]) -> None:
        self.footprint = footprint
        self.machines = machines
        self.step = footprint.step()
        self.beside_tables = footprint.loader() + footprint.vocabularies()  # of a worker's RAM
        self._table_bytes = {name: footprint.table(name) for name in footprint.config.tables}
        self._save_bytes = sum(self._table_bytes.values()) + self.step
        # The bytes that each worker's device has for tables and caches, beside a step's own.
        self.capacity = int(USABLE_SHARE * min(machine.memory for machine in machines)) - self.step
        self.nodes: dict[str, list[int]] = {}  # the ranks on each node
        for worker, machine in enumerate(machines):
            self.nodes.setdefault(machine.node, []).append(worker)

    def buffer(self, node: str) -> int:
        """Return the bytes of a node's checkpoint staging buffers. Two full saves are enough."""
        machine = self.machines[self.nodes[node][0]]
        asked = self.footprint.config.checkpoint.buffer_gb
        wanted = asked * 1e9 if asked else BUFFER_SHARE[machine.device] * machine.node_memory
        useful = max(2 * self._save_bytes, LEAST_USEFUL_BUFFER * len(self.nodes[node]))
        return int(min(wanted, useful, MAX_BUFFER_SHARE * machine.node_memory))

    def spare_on_device(self, needed: int) -> int:
        """Return what snapshots may take of a device on which training has `needed` bytes.

        A CPU's memory is RAM, of which they have the `buffer`.
        """
        return max(self.capacity + self.step - needed, 0) if self.footprint.on_gpu else 0

    def spare_ram(self, node: str, resident: list[str]) -> int:
        """Return the most RAM that a node could give its host and disk tiers."""
        workers = self.nodes[node]
        spare = USABLE_SHARE * self.machines[workers[0]].node_memory - self.buffer(node)
        spare -= len(workers) * self.beside_tables
        if not self.footprint.on_gpu:
            tables = sum(self._table_bytes[name] for name in resident) / len(self.machines)
            spare -= len(workers) * (self.step + tables)
        return max(int(spare), 0)

    def host(self, node: str, resident: list[str]) -> int:
        """Return the RAM that a node's host and disk tiers are allowed: at most `spare_ram`."""
        machine = self.machines[self.nodes[node][0]]
        asked = self.footprint.config.storage.host_gb
        wanted = asked * 1e9 if asked else HOST_SHARE[machine.device] * machine.node_memory
        return int(min(wanted, self.spare_ram(node, resident)))
