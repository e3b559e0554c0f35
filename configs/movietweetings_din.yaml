# The movietweetings task, with attention over the history. It reads the same files.
data:
  train: data/movietweetings/train.parquet
  valid: data/movietweetings/valid.parquet
  test: data/movietweetings/test.parquet
  label: label
  dense: [n_prior, prior_mean_rating]
tables:
  user: {rows: 1_000_000, dim: 32}
  movie: {rows: 1_000_000, dim: 32}
  year: {rows: 10_000, dim: 32}
  genre: {rows: 10_000, dim: 32}
features:
  user_id: {table: user}
  movie_id: {table: movie}
  year: {table: year}
  genres: {table: genre, pooling: mean, separator: "|"}
  history: {table: movie, pooling: sequence, max_length: 20}
model: {name: din, softmax: true}
train: {batch_size: 512, epochs: 1}
optimizer:
  sparse: {name: rowwise_adagrad, lr: 0.05}
  dense: {name: adagrad, lr: 0.01}
