"""A `Communicator` for one rank without its peers, which delivers the ids that they would send.

Routing does not depend on the rank. So each peer's batch goes through this rank's own `route` and
`input_dist` beforehand, and what it would send here is kept. Every collective is then a copy on the
device, which a graph can capture.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainer.embeddings.sharding.collection import ShardedEmbeddings
from trainer.ops.jagged import SparseFeatures
from trainer.pipeline.capacities import Capacities
from trainer.runtime.comm import Communicator

NOISE = 0.01  # the largest embedding or gradient that comes
PEERS_GRADIENT = 1e-12  # which also marks all of a replica's rows as touched

# Returns a worker's local batch, given the number of the global batch and the worker's rank.
Batches = Callable[[int, int], SparseFeatures]


@dataclass
class _Script:
    """What the peers send."""

    recording: list[Tensor] | None = None  # one peer's messages to this rank
    messages: list[Tensor] = field(default_factory=list)  # each integer all-to-all's, in turn
    delivered: int = 0
    # By their length: this rank's own sizes [agreements, length], and those that all agree on.
    agreements: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    noise: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class LocalTransport(Communicator):
    """Call `rehearse` before training. Lengths and ids are the peers', and floats are noise."""

    _script: _Script = field(default_factory=_Script)

    def rehearse(self, tables: ShardedEmbeddings, batches: Batches, count: int) -> None:
        """Record what all workers send this rank for `count` global batches, which then repeat.

        Under graphs, `count` must divide the number of ticks in their cycle.
        """
        if self.size == 1:
            return
        counts = []
        needs = []
        for number in range(count):
            for rank in range(self.size):
                features = batches(number, rank)
                counts.append(features.lengths.sum(1))
                needs.append(tables.route(features, counts[-1].cpu()).needs.long())
        capacities = self._agree(torch.stack(counts))
        sizes = self._agree(torch.stack(needs))

        script = self._script
        for number in range(count):
            by_rank = []
            for rank in range(self.size):
                script.recording = []
                routes = tables.route(batches(number, rank), capacities).routes
                tables.input_dist(routes, sizes, training=False)
                by_rank.append(script.recording)
            script.messages += [torch.cat(pieces) for pieces in zip(*by_rank, strict=True)]
        script.recording = None
        self._synchronize()

    def all_to_all(
        self, values: Tensor, send: list[int], receive: list[int], in_bf16: bool = False
    ) -> Tensor:
        if self.size == 1:
            return values
        script = self._script
        if values.is_floating_point():
            sent = values.bfloat16() if in_bf16 else values
            return self._noise(sum(receive), sent.dtype).clone().to(values.dtype)
        if script.recording is not None:
            script.recording.append(values[sum(send[: self.rank]) :][: send[self.rank]].clone())
            return values.new_zeros(sum(receive))
        message = script.messages[script.delivered % len(script.messages)]
        script.delivered += 1
        assert (len(message), message.dtype) == (sum(receive), values.dtype)
        return message.clone()

    def all_reduce(self, values: Tensor) -> None:
        if self.size > 1:
            values.add_(PEERS_GRADIENT)

    def all_reduce_max(self, values: Tensor) -> None:
        """Both agreements of a step may have one length, so the values tell which this is."""
        if self.size > 1:
            own, agreed = self._script.agreements[len(values)]
            which = (own != values).sum(1).argmin(0, keepdim=True)
            values.copy_(agreed.index_select(0, which)[0])

    def _agree(self, needs: Tensor) -> Tensor:
        """Given all workers' needs [batches * workers, n], return a long run's sizes [n]."""
        capacities = Capacities(self.device, lasting=self.device.type == "cuda")
        capacities.fit(needs.amin(0).cpu())  # only the sizes that vary get a margin
        sizes = capacities.fit(needs.amax(0).cpu())
        own = needs[self.rank :: self.size]
        agreed = sizes.to(self.device).expand_as(own)
        if earlier := self._script.agreements.get(len(sizes)):
            own = torch.cat([earlier[0], own])
            agreed = torch.cat([earlier[1], agreed])
        self._script.agreements[len(sizes)] = own.contiguous(), agreed.contiguous()
        return sizes

    def _noise(self, size: int, dtype: torch.dtype) -> Tensor:
        """The sizes never change, so all of it is made in the first step, before any capture."""
        noise = self._script.noise
        if (size, dtype) not in noise:
            values = torch.empty(size, dtype=dtype, device=self.device)
            noise[size, dtype] = values.uniform_(-NOISE, NOISE)
            self._synchronize()
        return noise[size, dtype]

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
