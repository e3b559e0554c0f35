# Two CPU workers wrote the checkpoints beside this file. Never write them anew.
data: {train: clicks.csv, label: label, dense: [price], shuffle: false}
tables:
  user: {dim: 6, init_scale: 0.3, min_count: 2, ttl_steps: 6, sharding: row_wise}
  item: {dim: 4, init_scale: 0.3, max_rows: 25, storage: host}
  tag: {rows: 40, dim: 4, init_scale: 0.3, ids: direct}
features:
  user: {table: user}
  item: {table: item}
  tags: {table: tag, pooling: mean, separator: "|"}
model: {bottom: [4], top: [4], cross_layers: 1, cross_rank: 2}
train: {batch_size: 8, epochs: 2, max_steps: 10, precision: fp32, compile: false}
checkpoint: {every_steps: 9, keep: 1}
wandb: {mode: disabled}
