"""The oracle: one plain, unsharded PyTorch model, with the optimizers written out."""

from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F

from trainer.data.encoder import Encoder
from trainer.data.order import Order
from trainer.data.reader import Reader
from trainer.embeddings.initial import initial_rows
from trainer.models.build import build_model


class Plain:
    def __init__(self, config, splits):
        self.config, self.splits = config, splits
        self.model = build_model(config)
        self.tables = {
            name: initial_rows(
                config.run.seed, name, table.init_scale, torch.arange(table.rows), range(table.dim)
            ).requires_grad_()
            for name, table in config.tables.items()
        }
        self.states = {name: {} for name in self.tables}
        dense = config.optimizer.dense
        kind = {"sgd": "SGD", "adagrad": "Adagrad", "adam": "Adam", "adamw": "AdamW"}[dense.name]
        options = {} if dense.name == "sgd" else {"eps": dense.eps}
        self.optimizer = getattr(torch.optim, kind)(self.model.parameters(), dense.lr, **options)

    def batches(self, split):
        """The whole global batches, cut to their real samples."""
        dataset = self.splits.datasets[split]
        order = Order.for_training(self.config, dataset.rows)
        for batch in Reader(dataset, order, Encoder.of(self.config), self.splits.scaling).batches():
            real = int(batch.mask.sum())
            bags = zip(batch.ids.split(batch.counts.tolist()), batch.lengths[:, :real], strict=True)
            yield batch.dense[:real], list(bags), batch.labels[:real]

    def logits(self, dense, bags):
        pooled = [
            F.embedding_bag(ids, self.tables[f.table], lengths.cumsum(0) - lengths, mode=f.pooling)
            for f, (ids, lengths) in zip(self.config.features.values(), bags, strict=True)
        ]
        return self.model(dense, torch.cat(pooled, dim=1))

    def train(self, *stops):
        """Under semi_sync an update waits until the next gradient is in, or training stops."""
        options, late = self.config.train.semi_sync, []
        for step, (dense, bags, labels) in enumerate(islice(self.batches("train"), stops[-1]), 1):
            losses = F.binary_cross_entropy_with_logits(
                self.logits(dense, bags), labels, reduction="none"
            )
            loss = losses.sum() / self.config.train.batch_size
            of_model = torch.autograd.grad(loss, [*self.model.parameters()], retain_graph=True)
            of_tables = torch.autograd.grad(loss, [*self.tables.values()])
            updates = [
                partial(self._update_model, of_model),
                partial(self._update_tables, of_tables, bags, step),
            ]
            stale = self.config.train.pipeline == "semi_sync" and step > options.warmup_steps
            on_time = 2 if step in stops or not stale else 0 if options.delay_dense else 1
            for update in late + updates[:on_time]:
                update()
            late = updates[on_time:]
        return self

    def _update_model(self, gradients):
        for parameter, gradient in zip(self.model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()

    def _update_tables(self, gradients, bags, step):
        for (name, weights), gradient in zip(self.tables.items(), gradients, strict=True):
            features = zip(self.config.features.values(), bags, strict=True)
            rows = torch.cat([ids for f, (ids, _) in features if f.table == name]).unique()
            self._update(weights.detach(), gradient[rows], self.states[name], rows, step)

    def _update(self, weights, gradient, state, rows, step):
        def moved(kind, decay, increment):
            values = state.setdefault(kind, torch.zeros_like(weights))
            values[rows] = decay * values[rows] + increment
            return values[rows]

        sparse = self.config.optimizer.sparse
        if sparse.name == "adagrad":
            gradient = gradient / (moved("sum", 1, gradient**2).sqrt() + sparse.eps)
        elif sparse.name == "rowwise_adagrad":
            squares = (gradient**2).mean(dim=1, keepdim=True)
            gradient = gradient / (moved("sum", 1, squares).sqrt() + sparse.eps)
        elif sparse.name == "adam":
            first, second = sparse.betas
            mean = moved("exp_avg", first, (1 - first) * gradient) / (1 - first**step)
            square = moved("exp_avg_sq", second, (1 - second) * gradient**2) / (1 - second**step)
            gradient = mean / (square.sqrt() + sparse.eps)
        weights[rows] -= sparse.lr * gradient

    @torch.no_grad()
    def score(self, split):
        """Return the logits and labels of every row."""
        count = -(-self.splits.datasets[split].rows // self.config.train.batch_size)
        batches = list(islice(self.batches(split), count))
        logits = torch.cat([self.logits(dense, bags) for dense, bags, _ in batches])
        return logits, torch.cat([labels for *_, labels in batches])
