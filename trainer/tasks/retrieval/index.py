"""`ItemIndex`, which ranks all items of a catalogue for each query, exactly.

A matrix product in fp32 rounds differently with the shapes of its operands and a row's place among
them. Two items with one vector would then not tie, and a list would depend on the workers. So each
vector is rounded to about 23 bits below its largest entry, which makes every dot product exact in
fp64, in any order. A score is that product, rounded once to fp32.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.core.hashing import NO_INDEX
from trainer.runtime.comm import Communicator

ROUND_QUERIES = 2**14  # of all workers, which share one pass over the items
ROUND_ENTRIES = 2**22  # in those queries' lists
# A tile is the scores of some queries by some items. Each takes about 16 bytes of the device.
TILE_SCORES = {"cpu": 2**21, "cuda": 2**25}
TILE_ITEMS = {"cpu": 2**14, "cuda": 2**16}

_LAST_INDEX = 2**32 - 1

Seen = tuple[np.ndarray, np.ndarray]  # offsets [queries + 1] into catalogue indices [seen]


class TopItems(NamedTuple):
    """The answers to some consecutive queries, on the host."""

    rows: slice  # which of the worker's queries these are
    scores: Tensor  # [queries, k], best first; -inf where the index is `NO_INDEX`
    indices: Tensor  # [queries, k], into the catalogue
    ranks: Tensor | None  # [queries], how many unseen items come before the target, or `NO_INDEX`


class ItemIndex:
    """One worker's contiguous slice of the catalogue's vectors, and the search over all slices.

    A search is collective: each worker passes its own queries, of which it may have none, with the
    same `k`, and gets its own answers. Of two items with one score, the lower index comes first.
    """

    def __init__(self, vectors: Tensor, first: int, items: int, comm: Communicator) -> None:
        """`vectors` [own items, width] are those from index `first` on, of `items` in all.

        They may be on the host, and then pass through `comm.device` a tile at a time.
        """
        assert 0 <= first <= first + len(vectors) <= items <= _LAST_INDEX
        self.vectors = vectors.detach()
        self.first = first
        self.items = items
        self.comm = comm

    def search(
        self, queries: Tensor, seen: Seen | None, k: int, targets: np.ndarray | None = None
    ) -> Iterator[TopItems]:
        """Yield the best `k` items for `queries` [n, width], a bounded number of queries at a time.

        All workers must take all that it yields. A query's `seen` items are left out; they may
        repeat, or be `NO_INDEX`. Where fewer than `k` items remain, the index is `NO_INDEX`.

        With the indices of `targets` [n], each also gets its place in a list of unlimited length.
        A target that is `NO_INDEX`, or is among the seen, has none.
        """
        comm = self.comm
        offsets, seen_items = seen or (np.zeros(len(queries) + 1), np.zeros(0))
        offsets, seen_items = (np.asarray(x, np.int64) for x in (offsets, seen_items))
        assert len(offsets) == len(queries) + 1
        step = max(min(ROUND_QUERIES, ROUND_ENTRIES // k) // comm.size, 1)
        totals = comm.all_gather_on_host(np.array([len(queries)]))
        for start in range(0, totals.max(), step):
            counts = np.clip(totals - start, 0, step)  # each worker's queries in this round
            rows = slice(min(start, len(queries)), min(start + step, len(queries)))
            bounds = offsets[rows.start : rows.stop + 1]
            items = seen_items[bounds[0] : bounds[-1]]
            owners = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
            wanted = None
            if targets is not None:
                wanted = targets[rows].astype(np.int64)
                wanted[owners[items == wanted[owners]]] = NO_INDEX
            pairs = np.column_stack([owners + counts[: comm.rank].sum(), items])
            best, ranks = self._round(queries[rows], pairs, wanted, counts.tolist(), k)
            scores, indices = _unpacked(best)
            yield TopItems(rows, scores.cpu(), indices.cpu(), ranks)

    @torch.no_grad()
    def _round(
        self, own: Tensor, pairs: np.ndarray, targets: np.ndarray | None, counts: list[int], k: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the packed lists [own, k] of this worker's queries, and the targets' ranks.

        `pairs` [seen, 2] has a query's place among all workers' queries, and an item that it saw.
        """
        comm = self.comm
        padded = F.pad(own.to(comm.device, torch.float32), (0, 0, 0, max(counts) - len(own)))
        gathered = comm.all_gather(padded).split(max(counts))
        queries = _rounded(torch.cat([x[:n] for x, n in zip(gathered, counts, strict=True)]))
        pairs = comm.all_gather_on_host(pairs) - [0, self.first]
        pairs = pairs[(pairs[:, 1] >= 0) & (pairs[:, 1] < len(self.vectors))]
        bars = (
            None
            if targets is None
            else self._target_scores(queries, comm.all_gather_on_host(targets))
        )

        best, ahead = self._scan(queries, pairs, bars, k)

        lists = comm.all_to_all(best.ravel(), [k * n for n in counts], [k * len(own)] * comm.size)
        lists = lists.view(comm.size, len(own), k).transpose(0, 1).flatten(1)
        best = lists.topk(k).values
        if targets is None:
            return best, None
        comm.all_reduce(ahead)
        ranks = ahead.split(counts)[comm.rank].cpu()
        return best, ranks.masked_fill(torch.from_numpy(targets == NO_INDEX), NO_INDEX)

    def _target_scores(self, queries: Tensor, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return each target's score, from the worker that has it, and its index in this slice."""
        device = queries.device
        local = targets - self.first
        here = np.flatnonzero((local >= 0) & (local < len(self.vectors)))
        vectors = self.vectors[torch.from_numpy(local[here]).to(self.vectors.device)].to(device)
        rows = torch.from_numpy(here).to(device)
        scores = torch.zeros(len(queries), device=device)
        scores[rows] = (queries[rows] * _rounded(vectors)).sum(dim=1).float()
        self.comm.all_reduce(scores)
        return scores, torch.from_numpy(local).to(device)

    def _scan(
        self, queries: Tensor, pairs: np.ndarray, bars: tuple[Tensor, Tensor] | None, k: int
    ) -> tuple[Tensor, Tensor]:
        """Return this slice's packed lists [queries, k], and its items before each target.

        The host never waits for the device here, unless the vectors are on the host.
        """
        device = queries.device
        own_items = max(len(self.vectors), 1)
        # A tile's vectors take no more room than its scores, and the last tile is not mostly empty.
        most = min(TILE_ITEMS[device.type], TILE_SCORES[device.type] // (2 * queries.shape[1]))
        columns = math.ceil(own_items / math.ceil(own_items / most))
        # The two selections of `_best` then have about as much to choose from.
        run = 2 ** round(math.log2(max(columns / k, 1)) / 2)
        columns += -columns % run
        rows = min(max(TILE_SCORES[device.type] // columns, 1), len(queries))
        row_starts = range(0, len(queries), rows)
        column_starts = range(0, len(self.vectors), columns)

        tile_of = pairs[:, 1] // columns * len(row_starts) + pairs[:, 0] // rows
        places = (pairs[:, 0] % rows * columns + pairs[:, 1] % columns)[tile_of.argsort()]
        hidden = torch.from_numpy(places).to(device)
        ends = np.bincount(tile_of, minlength=len(column_starts) * len(row_starts)).cumsum()
        tile_bounds = zip(np.r_[0, ends], ends, strict=False)

        nothing = torch.full((len(queries), k), -math.inf, device=device)
        best = _packed(nothing, torch.zeros_like(nothing, dtype=torch.int64))
        ahead = torch.zeros(len(queries), dtype=torch.int64, device=device)
        exact = queries.new_empty(rows, columns)
        tile = torch.empty_like(exact, dtype=torch.float32)
        for column in column_starts:
            vectors = self.vectors[column : column + columns].to(device)
            items = F.pad(_rounded(vectors), (0, 0, 0, columns - len(vectors))).T
            for row in row_starts:
                at = slice(row, row + rows)
                count = len(queries[at])
                scores = tile[:count].copy_(torch.mm(queries[at], items, out=exact[:count]))
                scores[:, len(vectors) :] = -math.inf
                scores.view(-1).index_fill_(0, hidden[slice(*next(tile_bounds))], -math.inf)
                runs = scores.view(count, -1, run)
                both = torch.cat([best[at], _best(runs, self.first + column, k)], dim=1)
                best[at] = both.topk(k, sorted=False).values
                if bars:
                    ahead[at] += _count_ahead(runs, bars[0][at], bars[1][at] - column)
        return best, ahead


def collect_vectors(parts: Iterable[Tensor], items: int) -> Tensor:
    """Join the item tower's outputs into [items, width], without ever holding them twice."""
    vectors = torch.zeros(0, 1)
    start = 0
    for part in parts:
        if not start:
            vectors = part.new_zeros(items, part.shape[1])
        vectors[start : start + len(part)] = part
        start += len(part)
    return vectors


def _rounded(vectors: Tensor) -> Tensor:
    """Return [n, width] in fp64, each row as integers times one power of two.

    The integers are so small that the dot product of two rows never needs more than 53 bits.
    """
    bits = (53 - (vectors.shape[1] - 1).bit_length()) // 2
    vectors = vectors.double()
    _, exponents = vectors.abs().amax(dim=1, keepdim=True).frexp()
    units = ((exponents.long() - bits + 1023) << 52).view(torch.float64)  # `pow` need not be exact
    return (vectors / units).round_().mul_(units)


def _packed(scores: Tensor, indices: Tensor) -> Tensor:
    """Return int64s that are larger for a higher score, and then for a lower index."""
    bits = scores.view(torch.int32)
    ordered = (bits & 0x7FFFFFFF).mul_(bits >> 31 | 1)
    return (ordered.long() << 32).add_(_LAST_INDEX).sub_(indices)


def _unpacked(packed: Tensor) -> tuple[Tensor, Tensor]:
    ordered = (packed >> 32).int()
    scores = ordered.abs().view(torch.float32).copysign(ordered)
    indices = _LAST_INDEX - (packed & _LAST_INDEX)
    return scores, indices.masked_fill(scores == -math.inf, NO_INDEX)


def _best(runs: Tensor, first: int, k: int) -> Tensor:
    """Return packed candidates that include the best `k` of a tile [queries, runs, items in each].

    Those lie in the `k` runs with the best items, so most scores are only read for a maximum.
    """
    _, count, run = runs.shape
    maxima = F.max_pool1d(runs.flatten(1)[None], run)[0] if runs.is_cpu else runs.amax(dim=2)
    packed = _packed(maxima, torch.arange(count, device=runs.device))
    chosen = packed.topk(min(k, count), sorted=False).indices[:, :, None]
    indices = chosen * run + torch.arange(first, first + run, device=runs.device)
    return _packed(runs.gather(1, chosen.expand(-1, -1, run)), indices).flatten(1)


def _count_ahead(runs: Tensor, scores: Tensor, targets: Tensor) -> Tensor:
    """Count the items of a tile that come before each target. This overwrites the tile.

    `scores` [queries] are the targets', and `targets` their columns, which may lie outside it.
    """
    queries, count, run = runs.shape
    device = runs.device
    scores = scores[:, None]
    targets = targets[:, None]
    # A tie counts in the runs before the target's, and in that one up to the target.
    own_run = targets // run
    nearest = own_run.clamp(0, count - 1)
    beside = runs.gather(1, nearest[:, :, None].expand(-1, -1, run))[:, 0]
    is_before = (torch.arange(run, device=device) < targets % run) & (own_run == nearest)
    ties = ((beside == scores) & is_before).sum(dim=1)
    just_below = scores.nextafter(torch.full_like(scores, -math.inf))
    bars = just_below.where(torch.arange(count, device=device) < own_run, scores)
    return runs.gt_(bars[:, :, None]).view(queries, -1).sum(dim=1).long() + ties
