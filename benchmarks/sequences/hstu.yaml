# HSTU with 4 layers of width 512, over a table of 50M items. `steps.py` writes its data.
data: {train: train.parquet, label: item}
tasks:
  item: {kind: retrieval, negatives: 1024, seen: none}
tables:
  item: {rows: 50_000_000, dim: 512, ids: direct, precision: fp16, storage: device}
features:
  item: {table: item}
  history: {table: item, pooling: sequence, padding: none, max_length: 2048, times: history_time}
# With no dropout, both sides can be checked to learn the same.
model: {name: hstu, layers: 4, heads: 4, dropout: 0}
train: {batch_size: 512}
optimizer:
  sparse: {name: rowwise_adagrad, lr: 0.01}
  dense: {name: adam, lr: 0.0001}
checkpoint: {buffer_gb: 0.1}
