"""The oracle of retrieval: the plain model, with the softmax written out query by query."""

import torch

from tests.support.plain import Plain
from trainer.models.interface import Inputs


class PlainRetrieval(Plain):
    """A batch has all its rows: the samples, and then the negatives, with log q as their labels."""

    def rows_of(self, batch):
        return batch.layout.samples

    def loss(self, dense, bags, log_q, weights):
        retrieval, names = self.config.retrieval, list(self.config.features)
        inputs = self.inputs(dense, bags)
        items = self.items(self.side(inputs, of_items=True))
        found = self.model.query_tower(self.side(inputs, of_items=False))
        ids, lengths, *_ = bags[names.index(retrieval.target)]
        item_ids = torch.full((len(items),), -1).masked_scatter(lengths > 0, ids)
        queries = found[0] if retrieval.history else found
        predictions = [*zip(queries, items, item_ids, weights, strict=True)]
        if retrieval.history:
            ids, lengths, *_ = bags[names.index(retrieval.history)]
            rows = self.tables[self.config.features[retrieval.history].table][ids]
            own = self.items(Inputs(rows[:, :0], rows, {retrieval.target: rows}, {}))
            predictions += zip(found[1], own, ids, weights.repeat_interleave(lengths), strict=False)
        total = 0 * items.sum()  # all of a batch's weights may be 0
        for query, item, item_id, weight in (x for x in predictions if x[3]):
            query = self.scaled(query)
            is_negative = log_q[:, 0].isfinite() & (item_ids != item_id)
            scores = torch.cat([(query @ item)[None], (items @ query - log_q[:, 0])[is_negative]])
            total = total - weight * scores.log_softmax(0)[0]
        return total

    def scaled(self, queries):
        temperature = self.config.retrieval.task.temperature
        return (
            queries / queries.norm(dim=-1, keepdim=True) / temperature if temperature else queries
        )

    def items(self, inputs):
        items = self.model.item_tower(inputs)
        is_cosine = self.config.retrieval.task.temperature
        return items / items.norm(dim=1, keepdim=True).clamp(min=1e-3) if is_cosine else items

    def side(self, inputs, of_items):
        retrieval, data = self.config.retrieval, self.config.data
        names = [x for x in self.config.features if (x in retrieval.item_features) == of_items]
        columns = [(name in retrieval.item_dense) == of_items for name in data.dense] * 2
        pooled = [inputs.features[name] for name in names if name not in inputs.lengths]
        return Inputs(
            inputs.dense[:, torch.tensor(columns, dtype=torch.bool)],
            torch.cat([inputs.pooled[:, :0], *pooled], dim=1),
            *(
                {x: part[x] for x in names if x in part}
                for part in (inputs.features, inputs.lengths, inputs.jagged)
            ),
            seeds=None if of_items else inputs.seeds,
        )
