"""Captures the segments of a run's steady state as CUDA graphs, and replays them.

A graph reads and writes fixed addresses, but a batch's buffers live for several ticks. So a whole
`CYCLE` of ticks is captured, each leaving its buffers where the next one reads them. After the last
tick of a cycle, the buffers in flight are copied to where the first one found them. What an eager
stage has made is copied in before the first graph that reads it.

The graphs last until the shapes change or the pipeline drains. The same segments are then issued
stage by stage, so a batch of any size is trained as it would be without graphs. Graphs that take
little memory may be kept through a drain, and the next run then enters their cycle at its start.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.pipeline.compiler import Program, Segment
from trainer.pipeline.lanes import Lane
from trainer.pipeline.timer import Recorded, Stopwatch
from trainer.pipeline.work import Buffer, InFlight
from trainer.runtime.cuda_graph import GraphPool, borrowed

# Ticks. A cycle is a multiple of this if a batch is in flight for longer.
CYCLE = 16
# Capturing a tick takes longer than issuing it, so it pays only with this many still to come.
LEAST_TICKS = 3 * CYCLE
# Bytes. One launch for many tensors moves large ones at under half a plain copy's speed.
LARGE_COPY = 2**20

Issue = Callable[[InFlight, Segment], None]


class _Value(NamedTuple):
    """A buffer's place in the graphs' memory."""

    name: str
    lead: int  # its batch, counted from the tick
    value: Any


class _Recording(NamedTuple):
    """One segment of one tick of the cycle, and what a replay does to the buffers in flight."""

    replay: Callable[[], None]
    tick: int  # at which it was captured
    fed: list[_Value]  # made by eager stages
    made: list[_Value]  # those that outlast it
    released: list[tuple[str, int]]  # the names and leads of older buffers
    on_host: list[Any]  # kept alive, as the graph may copy from them
    timed: Recorded


class Replayer:
    """Runs the segments of a graphed program: as graphs wherever it can.

    `shapes()` stands for all that decides the kernels of the stages that are not eager: the values
    that they look at on the host, and the shapes and addresses of what they use. It must change
    once any of those does for a batch in flight, and at the same point on every worker, as
    collectives must be captured and replayed by all workers together.
    """

    def __init__(
        self,
        program: Program,
        lane: Lane,
        shapes: Callable[[], Hashable],
        stopwatch: Stopwatch | None,
        keeps: bool,
    ) -> None:
        """`lane` is that of the graphs.

        If it `keeps` them between runs, only a change of `shapes()` may move what they use. And as
        each worker decides by their size whether it does, they must have no collectives.
        """
        self._cycle = CYCLE * -(-program.depth // CYCLE)
        self._declarations = declarations = program.declarations
        self._depth = program.depth
        self._first_repeat = program.first_repeat
        self._keeps = keeps
        self._lane = lane
        self._shapes = shapes
        self._stopwatch = stopwatch
        self._on_device = {x for s in declarations.stages for x in declarations.read_on_device(s)}
        self._last_shapes: Hashable = None
        # These are of the present run.
        self._batches = 0
        self._in_flight: InFlight = {}
        self._changed_at = 0
        self._is_in_graphs = False
        # These last as long as the graphs.
        self._pool: GraphPool | None = None
        self._first_tick = 0
        self._first_step = 0  # that tick's, by the stopwatch
        self._first_values: list[_Value] = []
        self._recordings: dict[tuple[int, int], _Recording] = {}

    def start(self, batches: int, in_flight: InFlight) -> None:
        """Begin a run of at most so many batches."""
        if self._is_in_graphs:  # the last run was abandoned
            self._close()
        self._batches = batches
        self._in_flight = in_flight
        self._changed_at = -2 * self._depth
        self._first_tick = self._first_repeat
        if self._pool and self._stopwatch:  # the graphs time the same ticks of their cycle
            first_step = self._stopwatch.first_step + self._first_tick
            self._stopwatch.phase += first_step - self._first_step
            self._first_step = first_step

    def run(self, segment: Segment, issue: Issue) -> None:
        """`issue` runs a segment stage by stage."""
        tick = segment.tick
        shapes = self._shapes()
        has_changed = shapes != self._last_shapes
        if has_changed:
            self._last_shapes = shapes
            self._changed_at = tick
        if has_changed:
            self._close()
        elif not segment.repeats:
            self.pause()
        elif self._pool and not self._is_in_graphs:
            self._enter()
        elif not self._pool and self._may_begin(segment):
            self._begin(tick)
        if self._is_in_graphs:
            self._lane.run(partial(self._replay, segment, issue))
        else:
            self._issue_and_flag(segment, issue)

    def pause(self) -> None:
        """Leave the graphs, if the run is in them, and free them unless they can be kept."""
        if not (self._pool and self._is_in_graphs):
            return
        is_whole = len({tick for tick, _ in self._recordings}) == self._cycle
        if self._keeps and is_whole and self._pool.is_small():
            self._lane.run(self._leave)
        else:
            self._close()

    def _close(self) -> None:
        if self._is_in_graphs:
            self._lane.run(self._leave)
        if self._pool:
            self._lane.run(self._pool.close)
        self._pool = None
        self._first_values = []
        self._recordings = {}

    def _may_begin(self, segment: Segment) -> bool:
        """All batches in flight must have the same shapes, for which every kernel has then run."""
        is_settled = segment.tick - self._changed_at > self._depth
        pays = self._batches - segment.tick >= LEAST_TICKS
        return segment.repeats and segment.number == 0 and is_settled and pays

    def _begin(self, tick: int) -> None:
        self._pool = GraphPool()
        self._is_in_graphs = True
        self._first_tick = tick
        self._first_step = self._stopwatch.first_step + tick if self._stopwatch else 0
        self._first_values = [_Value(x.name, n - tick, x.value) for n, x in self._carried()]

    def _enter(self) -> None:
        """Take up kept graphs. Their first replay copies in the buffers in flight."""
        self._is_in_graphs = True
        for _, buffer in self._carried():
            buffer.fed_from = buffer.value  # or its own lane might reuse it before that copy

    def _leave(self) -> None:
        """Move the buffers in flight out of the graphs' memory."""
        self._copy_out_views()
        for _, buffer in self._carried():
            buffer.value = tree_map_only(Tensor, torch.clone, buffer.value)
        self._is_in_graphs = False

    def _replay(self, segment: Segment, issue: Issue) -> None:
        tick = segment.tick
        in_flight = self._in_flight
        key = (tick - self._first_tick) % self._cycle, segment.number
        recording = self._recordings.get(key)
        if not recording:
            recording = self._recordings[key] = self._capture(segment, issue)
        else:
            if key == (0, 0):
                self._copy_out_views()
                self._move(self._first_values, tick)
            self._move(recording.fed, tick)
            for name, lead, value in recording.made:
                in_flight[tick + lead][name] = Buffer(name, value, in_graphs=True)
            recording.replay()
            for name, lead in recording.released:
                del in_flight[tick + lead][name]
        if self._stopwatch:
            self._stopwatch.replayed(recording.timed, tick - recording.tick)

    def _capture(self, segment: Segment, issue: Issue) -> _Recording:
        """Capture the segment, and run it."""
        assert self._pool
        tick = segment.tick
        before = dict(self._buffers())
        inputs = self._inputs(segment)
        to_feed = {key: x for key, x in inputs.items() if not x.in_graphs}
        stages = [self._declarations.stages[x.name] for x in segment.body if x.action == "run"]
        looked_at = {name for stage in stages for name in stage.on_host}
        on_host = [x.value for (name, _), x in before.items() if name in looked_at]
        # Freeing pinned memory records an event on the streams that have used it, and no event of
        # a capturing stream may be asked about.
        pinned = [x for x in _tensors([x.value for x in before.values()]) if x.is_cpu]

        def feed_and_issue() -> list[_Value]:
            for buffer in to_feed.values():
                buffer.fed_from = buffer.value
                buffer.value = tree_map_only(Tensor, torch.empty_like, buffer.value)
            fed = [_borrowed(name, batch - tick, x) for (name, batch), x in to_feed.items()]
            self._issue_and_flag(segment, issue)
            return fed

        sources = [buffer.value for buffer in to_feed.values()]
        with ExitStack() as stack:
            timed = stack.enter_context(self._stopwatch.recording()) if self._stopwatch else []
            replay, fed = self._pool.capture(feed_and_issue)
        del pinned
        _copy([each.value for each in fed], sources)
        replay()
        after = dict(self._buffers())
        made = [_borrowed(n, b - tick, x) for (n, b), x in after.items() if (n, b) not in before]
        released = [(name, batch - tick) for name, batch in before.keys() - after.keys()]
        return _Recording(replay, tick, fed, made, released, on_host, timed)

    def _issue_and_flag(self, segment: Segment, issue: Issue) -> None:
        before = {key for key, _ in self._buffers()}
        for buffer in self._inputs(segment).values():
            buffer.in_graphs = True
        issue(self._in_flight, segment)
        for key, buffer in self._buffers():
            buffer.in_graphs |= key not in before

    def _move(self, targets: list[_Value], tick: int) -> None:
        """Copy buffers to where the graphs read them."""
        buffers = [self._in_flight[tick + lead][name] for name, lead, _ in targets]
        _copy([target.value for target in targets], [buffer.value for buffer in buffers])
        for buffer, target in zip(buffers, targets, strict=True):
            if not buffer.in_graphs:
                buffer.fed_from = buffer.value
                buffer.in_graphs = True
            buffer.value = target.value

    def _copy_out_views(self) -> None:
        """An eager stage may have returned views of graphs' buffers, which are about to move."""
        for (name, batch), buffer in self._buffers():
            bases = map(self._in_flight[batch].get, self._declarations.behind(name))
            if not buffer.in_graphs and any(base and base.in_graphs for base in bases):
                buffer.value = tree_map_only(Tensor, torch.clone, buffer.value)

    def _buffers(self) -> Iterator[tuple[tuple[str, int], Buffer]]:
        """Yield each buffer in flight, after its name and batch."""
        for batch, buffers in self._in_flight.items():
            yield from (((name, batch), buffer) for name, buffer in buffers.items())

    def _carried(self) -> Iterator[tuple[int, Buffer]]:
        """Yield the buffers on the device that segments hand on, each after its batch."""
        for (name, batch), buffer in self._buffers():
            if buffer.in_graphs and name in self._on_device:
                yield batch, buffer

    def _inputs(self, segment: Segment) -> dict[tuple[str, int], Buffer]:
        """Return the buffers on the device that a segment reads, and that are there before it."""
        return {
            (name, batch): self._in_flight[batch][name]
            for action, _, stage, batch in segment.instructions()
            if action == "run"
            for name in self._declarations.read_on_device(stage)
            if name in self._in_flight[batch]
        }


def _borrowed(name: str, lead: int, buffer: Buffer) -> _Value:
    """Note where a buffer lies, without keeping later ticks from using that memory in turn."""
    return _Value(name, lead, tree_map_only(Tensor, borrowed, buffer.value))


def _copy(targets: list[Any], sources: list[Any]) -> None:
    """Copy the tensors of buffers. Several buffers may hold the same one."""
    pairs = {}
    for target, source in zip(_tensors(targets), _tensors(sources), strict=True):
        assert target.shape == source.shape, "a shape has changed, but `shapes()` has not"
        pairs[target.data_ptr(), target.shape, target.stride(), target.dtype] = target, source
    small = []
    for target, source in pairs.values():
        if target.nbytes < LARGE_COPY:
            small.append((target, source))
        else:
            target.copy_(source)
    if small:
        targets, sources = map(list, zip(*small, strict=True))
        torch._foreach_copy_(targets, sources)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
