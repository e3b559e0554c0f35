# How will a user rate a movie? The tutorial makes the files, with `shardline prepare`.
data:
  train: data/movietweetings/train.parquet
  valid: data/movietweetings/valid.parquet
  test: data/movietweetings/test.parquet
  label: rating
  dense: [n_prior, prior_mean_rating]
tasks:
  rating: {kind: regression}
tables:
  user: {dim: 32}
  movie: {dim: 32}
  year: {dim: 32}
  genre: {dim: 32}
features:
  user_id: {table: user}
  movie_id: {table: movie}
  year: {table: year}
  genres: {table: genre, pooling: mean, separator: "|"}
  history: {table: movie, pooling: mean, max_length: 20}
model: {name: dcn_v2}
train: {batch_size: 256, epochs: 1}
optimizer:
  sparse: {name: rowwise_adagrad, lr: 0.025}
  dense: {name: adagrad, lr: 0.01}
