# One CPU worker wrote the checkpoint, the export and the lists beside this file. Never write them anew.
data: {train: train.parquet, valid: valid.parquet, label: item, dense: [price, hour], shuffle: false}
tasks:
  item: {kind: retrieval, items: items.parquet, item_features: [genres, price], negatives: 5, temperature: 0.5, top: [5]}
tables:
  item: {dim: 4, init_scale: 0.3}
  genre: {rows: 7, dim: 4, ids: direct, init_scale: 0.3}
features:
  history: {table: item, pooling: sequence, max_length: 3, times: when}
  item: {table: item}
  genres: {table: genre, pooling: mean}
model: {name: two_tower, query: [4], item: [4]}
train: {batch_size: 4, max_steps: 9, precision: fp32, compile: false}
checkpoint: {every_steps: 8, keep: 1}
wandb: {mode: disabled}
