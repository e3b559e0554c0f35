"""The softmax loss of queries against their own items and a shared set of negatives.

With s for a dot product, and q for how often a negative is expected to be drawn:

    loss = log(exp(s_own) + sum over the negatives of exp(s - log q)) - s_own

A negative that is the query's own item, an accidental hit, is left out. The sum then estimates that
over all other items without bias, and is exactly that if each is drawn once.

The scores [queries, negatives] are by far the largest tensor of a step. So the gradients are worked
out along with the loss, a block of queries at a time, and no score is kept for the backward pass.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Scores in a block. A CPU's stay in its cache.
CPU_SCORES = 2**19
GPU_SCORES = 2**28


class Queries(NamedTuple):
    """What is to be predicted: each query, with its own item."""

    vectors: Tensor  # [queries, width]
    items: Tensor  # [queries, width]
    ids: Tensor  # [queries], of those items
    weights: Tensor  # [queries], in the loss


class Candidates(NamedTuple):
    """The negatives of all queries."""

    vectors: Tensor  # [negatives, width]
    ids: Tensor  # [negatives]
    log_q: Tensor  # [negatives]; infinity for a row that holds no negative


def block_rows(negatives: int, on_gpu: bool) -> int:
    """Return how many queries are scored at once."""
    return max((GPU_SCORES if on_gpu else CPU_SCORES) // negatives, 128)


def losses_and_gradients(queries: Queries, candidates: Candidates) -> tuple[Tensor, ...]:
    """Return one block's losses [queries], and then the gradients of their weighted sum.

    Those are of the queries' vectors, of their items, and of the candidates' vectors. The products
    are computed in the candidates' type.
    """
    dtype = candidates.vectors.dtype
    own = (queries.vectors.float() * queries.items.float()).sum(dim=1)
    vectors = queries.vectors.to(dtype)
    scores = (vectors @ candidates.vectors.T).float().sub_(candidates.log_q)
    scores.masked_fill_(queries.ids[:, None] == candidates.ids, -torch.inf)
    most = torch.maximum(scores.amax(dim=1), own)
    shares = scores.sub_(most[:, None]).exp_()
    of_others = shares.sum(dim=1)
    total = of_others + (own - most).exp()
    scale = (queries.weights / total)[:, None]
    own_gradient = -of_others[:, None] * scale
    shares = shares.to(dtype)
    return (
        total.log() + (most - own),
        ((shares @ candidates.vectors) * scale + own_gradient * queries.items).to(
            queries.vectors.dtype
        ),
        (own_gradient * queries.vectors).to(queries.items.dtype),
        (shares.T @ (queries.vectors * scale).to(dtype)).float(),
    )
