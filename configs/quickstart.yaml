# A generated click log with a planted signal. It needs no download and no GPU.
data:
  generate:
    train_rows: 300_000
    valid_rows: 30_000
    test_rows: 30_000
    columns:
      user: {values: 5000}
      item: {values: 2000}
      site: {values: 30}
      tags: {values: 100, length: 4, ragged: true}
  label: click
  dense: [price, position]
tables:
  user: {rows: 50_000, dim: 16}
  item: {rows: 20_000, dim: 16}
  site: {rows: 1000, dim: 8}
  tag: {rows: 2000, dim: 8}
features:
  user: {table: user}
  item: {table: item}
  site: {table: site}
  tags: {table: tag, pooling: mean}
train: {batch_size: 512, epochs: 1}
