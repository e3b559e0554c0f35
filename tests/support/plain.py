"""The oracle: one plain, unsharded PyTorch model, with the optimizers written out."""

from collections import Counter
from functools import partial
from itertools import chain, islice, product

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from trainer.models.build import build_model
from trainer.models.dropout import SampleSeeds
from trainer.models.interface import Inputs
from trainer.ops.initializer import initial_rows
from trainer.ops.sequences import Jagged
from trainer.runtime.comm import Communicator

KEYED_ROWS = 3000


class PlainVocabulary:
    """A keyed table's ids, in dicts. Row 0 is the unknown one, and no row is ever used twice."""

    def __init__(self, table, batch_size):
        self.table = table
        self.rows, self.counts, self.last_seen = {}, Counter(), {}
        self.admitted = self.evicted = 0
        steps = min(table.ttl_steps or 10_000, (table.max_rows or 10**18) // batch_size)
        self.interval = max(steps // 16, 1)

    def admit(self, ids, step):
        for key in torch.cat(ids).tolist():
            self.last_seen[key] = step
            if key not in self.rows:
                self.counts[key] += 1
                if self.counts[key] >= self.table.admission_count:
                    self.admitted += 1
                    self.rows[key] = self.admitted
                    del self.counts[key]
                    yield key

    def evict(self, step):
        if step % self.interval:
            return
        ttl = self.table.ttl_steps
        gone = {key for key, seen in self.last_seen.items() if ttl and seen <= step - ttl}
        oldest = sorted((self.last_seen[key], key) for key in self.rows)
        if self.table.max_rows and len(oldest) > self.table.max_rows:
            limit = oldest[-self.table.max_rows - 1]
            gone |= {key for key, seen in self.last_seen.items() if (seen, key) <= limit}
        self.evicted += len(gone & self.rows.keys())
        for key, known in product(gone, (self.rows, self.counts, self.last_seen)):
            known.pop(key, None)


class Plain:
    def __init__(self, config, splits, first_batches=()):
        """`first_batches` take the place of the first steps' own."""
        self.config, self.splits, self.first_batches = config, splits, first_batches
        self.model = build_model(config.model_spec)
        self.step = 0
        self.tables = {
            name: self._rounded(
                name,
                torch.zeros(KEYED_ROWS, t.dim)
                if t.is_keyed
                else initial_rows(
                    config.run.seed, name, t.init_scale, torch.arange(t.rows), range(t.dim)
                ),
            ).requires_grad_()
            for name, t in config.tables.items()
        }
        self.vocabularies = {
            name: PlainVocabulary(t, config.train.batch_size)
            for name, t in config.tables.items()
            if t.is_keyed
        }
        self.states = {name: {} for name in self.tables}
        dense = config.optimizer.dense
        kind = {"sgd": "SGD", "adagrad": "Adagrad", "adam": "Adam", "adamw": "AdamW"}[dense.name]
        options = {} if dense.name == "sgd" else {"eps": dense.eps}
        if dense.weight_decay is not None:
            options["weight_decay"] = dense.weight_decay
        self.weights = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = getattr(torch.optim, kind)(self.weights, dense.lr, **options)

    def batches(self, split):
        """The whole global batches, cut to their real samples.

        A bag is (ids, lengths, weights, times).
        """
        features = self.config.features.values()
        first = self.first_batches if split == "train" else ()
        loader = self.splits.loader(split, Communicator(torch.device("cpu")))
        for batch in chain(first, islice(loader.batches(), len(first), None)):
            real, bags, weights = self.rows_of(batch), [], batch.id_weights
            lists = batch.ids.long().split(batch.counts.tolist())
            times = iter(lists[len(features) :])
            for feature, ids, lengths in zip(features, lists, batch.lengths, strict=False):
                own = weights[: len(ids)] if feature.is_weighted else None
                bags.append((ids, lengths[:real], own, next(times) if feature.times else None))
                weights = weights[len(ids) :] if feature.is_weighted else weights
            yield batch.dense[:real], bags, batch.labels[:real], batch.sample_weights[:real]

    def rows_of(self, batch):
        return int(batch.real)

    def with_rows(self, bags, step=None):
        """Turn keys into rows. In a training `step`, admit before that, and evict after."""
        tables = [feature.table for feature in self.config.features.values()]
        bags = list(bags)
        for name, vocabulary in self.vocabularies.items():
            own, table = [n for n, x in enumerate(tables) if x == name], self.config.tables[name]
            trains = step and not table.frozen
            for key in vocabulary.admit([bags[n][0] for n in own], step) if trains else ():
                arguments = table.init_scale, torch.tensor([key]), range(table.dim)
                row = initial_rows(self.config.run.seed, name, *arguments)
                self.tables[name].data[vocabulary.rows[key]] = self._rounded(name, row[0])
            for n in own:
                rows = [vocabulary.rows.get(key, 0) for key in bags[n][0].tolist()]
                bags[n] = torch.tensor(rows, dtype=torch.int64), *bags[n][1:]
            if trains:
                vocabulary.evict(step)
        return bags

    def inputs(self, dense, bags):
        features, sizes, jagged, pooled = {}, {}, {}, [dense[:, :0]]
        for (name, f), (ids, lengths, weights, times) in zip(
            self.config.features.items(), bags, strict=True
        ):
            rows = self.tables[f.table][ids]
            rows = rows if weights is None else rows * weights[:, None]
            padded = pad_sequence(rows.split(lengths.tolist()), batch_first=True)
            if f.pooling == "sequence":
                features[name] = F.pad(padded, (0, 0, 0, f.max_length - padded.shape[1]))
                sizes[name] = lengths.long()
                # One spare token, as an operator may need one even if all sequences are empty.
                times = None if times is None else F.pad(times, (0, 1))
                offsets = F.pad(sizes[name].cumsum(0), (1, 0))
                jagged[name] = Jagged(F.pad(rows, (0, 0, 0, 1)), offsets, f.max_length, times)
                continue
            features[name] = padded.sum(dim=1)
            if f.pooling == "mean" and weights is None:  # the reader has divided the weights
                features[name] = features[name] / lengths.clamp(min=1)[:, None]
            pooled.append(features[name])
        seeds = SampleSeeds(self.config.run.seed, torch.arange(len(dense)))
        seeds = seeds.at(torch.tensor(self.step).int()) if self.model.training else None
        return Inputs(dense, torch.cat(pooled, dim=1), features, sizes, jagged, seeds)

    def logits(self, dense, bags):
        return self.model(self.inputs(dense, bags)).view(len(dense), -1)

    def loss(self, dense, bags, labels, sample_weights):
        """The sum over a batch, for binary labels."""
        logits = self.logits(dense, bags)
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return sample_weights @ losses @ torch.tensor(self.config.data.loss_weights)

    def train(self, *stops):
        """Under semi_sync an update waits until the next gradient is in, or training stops."""
        options, late = self.config.train.semi_sync, []
        batches = islice(self.batches("train"), stops[-1])
        self.model.train()
        for step, (dense, bags, labels, sample_weights) in enumerate(batches, 1):
            self.step = step
            bags = self.with_rows(bags, step)
            loss = self.loss(dense, bags, labels, sample_weights) / self.config.train.batch_size
            found = torch.autograd.grad(
                loss, [*self.weights, *self.tables.values()], materialize_grads=True
            )
            updates = [
                partial(self._update_model, found[: len(self.weights)], step),
                partial(self._update_tables, found[len(self.weights) :], bags, step),
            ]
            stale = self.config.train.pipeline == "semi_sync" and step > options.warmup_steps
            on_time = 2 if step in stops or not stale else 0 if options.delay_dense else 1
            for update in late + updates[:on_time]:
                update()
            late = updates[on_time:]
        return self

    def _rounded(self, table, values):
        return values.half().float() if self.config.tables[table].precision == "fp16" else values

    def _rate(self, optimizer, step):
        steps = self.config.train.epochs * self.splits.epoch_steps
        return optimizer.lr * optimizer.schedule.share(step, steps)

    def _update_model(self, gradients, step):
        for parameter, gradient in zip(self.weights, gradients, strict=True):
            parameter.grad = gradient.to_dense().clone()
        if limit := self.config.optimizer.dense.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.weights, limit)
        self.optimizer.param_groups[0]["lr"] = self._rate(self.config.optimizer.dense, step)
        self.optimizer.step()

    def _update_tables(self, gradients, bags, step):
        for (name, weights), gradient in zip(self.tables.items(), gradients, strict=True):
            table = self.config.tables[name]
            if table.frozen:
                continue
            features = zip(self.config.features.values(), bags, strict=True)
            rows = torch.cat([ids for f, (ids, *_) in features if f.table == name]).unique()
            self._update(weights.detach(), gradient[rows], self.states[name], rows, step, table.lr)
            weights.data = self._rounded(name, weights.data)

    def _update(self, weights, gradient, state, rows, step, own_rate):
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
        factor = own_rate / sparse.lr if own_rate else 1
        weights[rows] -= factor * self._rate(sparse, step) * gradient

    @torch.no_grad()
    def score(self, split):
        """Return the logits and labels of every row: [rows], or [rows, labels] for several."""
        self.model.eval()
        count = -(-self.splits.datasets[split].rows // self.config.train.batch_size)
        batches = list(islice(self.batches(split), count))
        logits = torch.cat(
            [self.logits(dense, self.with_rows(bags)) for dense, bags, *_ in batches]
        )
        return logits.squeeze(1), torch.cat([labels for _, _, labels, _ in batches]).squeeze(1)
