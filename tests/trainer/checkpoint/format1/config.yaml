# Two workers on an H100 wrote the checkpoints beside this file. Never write them anew.
data: {train: clicks.csv, valid: clicks.csv, label: label, dense: [price]}
tables:
  user: {rows: 1e6, dim: 6, init_scale: 0.3, sharding: row_wise, storage: disk, cache_rows: 4}
  item: {rows: 200, dim: 4, init_scale: 0.3, sharding: table_wise, storage: host}
  tag: {rows: 40, dim: 4, init_scale: 0.3, sharding: data_parallel, ids: direct}
features:
  user: {table: user}
  item: {table: item}
  tags: {table: tag, pooling: mean, separator: "|"}
model: {bottom: [4], top: [4], cross_layers: 1, cross_rank: 2}
train: {batch_size: 8, epochs: 2, max_steps: 8, precision: fp32, compile: false}
checkpoint: {every_steps: 6}
wandb: {mode: disabled}
