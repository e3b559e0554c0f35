# One CPU worker wrote the checkpoint, the export and the scores beside this file. Never write them anew.
data:
  train: ratings.csv
  derive:
    liked: rating >= 8
    stars: rating / 2
    hour: hour(to_timestamp(timestamp))
    user_year: concat(user_id, '_', year)
  where: rating is not null
  label: [stars, liked, bought, minutes, reaction]
  dense: [price]
  shuffle: false
tasks:
  stars: {kind: regression, loss: huber}
  liked: {negative_rate: 0.5}
  bought: {missing: skip}
  minutes: {kind: regression, loss: tweedie}
  reaction: {kind: multiclass}
tables:
  hour: {rows: 24, dim: 4, init_scale: 0.3, ids: direct}
  user_year: {dim: 4, init_scale: 0.3}
  price: {rows: 4, dim: 4, init_scale: 0.3}
features:
  hour: {table: hour}
  user_year: {table: user_year}
  price_band: {column: price, buckets: 4, table: price}
model: {bottom: [4], top: [8], cross_layers: 1, cross_rank: 2}
train: {batch_size: 8, epochs: 2, max_steps: 5, precision: fp32, compile: false}
wandb: {mode: disabled}
