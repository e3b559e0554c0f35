# The shape of MLPerf's DLRM-DCNv2, on generated ids, with tables capped at 10M rows (28 GB).
# It measures speed: 64 batches wait in pinned memory and are trained on again and again.
data:
  generate:
    train_rows: 524_288
    exponent: 1.05
    columns:
      C1: {values: 10_000_000, length: 3}
      C2: {values: 39_060, length: 2}
      C3: {values: 17_295, length: 1}
      C4: {values: 7_424, length: 2}
      C5: {values: 20_265, length: 6}
      C6: {values: 3, length: 1}
      C7: {values: 7_122, length: 1}
      C8: {values: 1_543, length: 1}
      C9: {values: 63, length: 1}
      C10: {values: 10_000_000, length: 7}
      C11: {values: 3_067_956, length: 3}
      C12: {values: 405_282, length: 8}
      C13: {values: 10, length: 1}
      C14: {values: 2_209, length: 6}
      C15: {values: 11_938, length: 9}
      C16: {values: 155, length: 5}
      C17: {values: 4, length: 1}
      C18: {values: 976, length: 1}
      C19: {values: 14, length: 1}
      C20: {values: 10_000_000, length: 12}
      C21: {values: 10_000_000, length: 100}
      C22: {values: 10_000_000, length: 27}
      C23: {values: 590_152, length: 10}
      C24: {values: 12_973, length: 3}
      C25: {values: 108, length: 1}
      C26: {values: 36, length: 1}
  label: label
  dense: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  dense_transform: none
  in_memory: true
tables:
  C1: {rows: 10_000_000, dim: 128, ids: direct}
  C2: {rows: 39_060, dim: 128, ids: direct}
  C3: {rows: 17_295, dim: 128, ids: direct}
  C4: {rows: 7_424, dim: 128, ids: direct}
  C5: {rows: 20_265, dim: 128, ids: direct}
  C6: {rows: 3, dim: 128, ids: direct}
  C7: {rows: 7_122, dim: 128, ids: direct}
  C8: {rows: 1_543, dim: 128, ids: direct}
  C9: {rows: 63, dim: 128, ids: direct}
  C10: {rows: 10_000_000, dim: 128, ids: direct}
  C11: {rows: 3_067_956, dim: 128, ids: direct}
  C12: {rows: 405_282, dim: 128, ids: direct}
  C13: {rows: 10, dim: 128, ids: direct}
  C14: {rows: 2_209, dim: 128, ids: direct}
  C15: {rows: 11_938, dim: 128, ids: direct}
  C16: {rows: 155, dim: 128, ids: direct}
  C17: {rows: 4, dim: 128, ids: direct}
  C18: {rows: 976, dim: 128, ids: direct}
  C19: {rows: 14, dim: 128, ids: direct}
  C20: {rows: 10_000_000, dim: 128, ids: direct}
  C21: {rows: 10_000_000, dim: 128, ids: direct}
  C22: {rows: 10_000_000, dim: 128, ids: direct}
  C23: {rows: 590_152, dim: 128, ids: direct}
  C24: {rows: 12_973, dim: 128, ids: direct}
  C25: {rows: 108, dim: 128, ids: direct}
  C26: {rows: 36, dim: 128, ids: direct}
features:
  C1: {table: C1}
  C2: {table: C2}
  C3: {table: C3}
  C4: {table: C4}
  C5: {table: C5}
  C6: {table: C6}
  C7: {table: C7}
  C8: {table: C8}
  C9: {table: C9}
  C10: {table: C10}
  C11: {table: C11}
  C12: {table: C12}
  C13: {table: C13}
  C14: {table: C14}
  C15: {table: C15}
  C16: {table: C16}
  C17: {table: C17}
  C18: {table: C18}
  C19: {table: C19}
  C20: {table: C20}
  C21: {table: C21}
  C22: {table: C22}
  C23: {table: C23}
  C24: {table: C24}
  C25: {table: C25}
  C26: {table: C26}
model:
  name: dcn_v2
  bottom: [512, 256, 128]
  cross_layers: 3
  cross_rank: 512
  top: [1024, 1024, 512, 256]
train: {batch_size: 8192, epochs: 8}
optimizer:
  # Low rates keep the batches from being learnt by heart: vanishing gradients run faster.
  sparse: {name: rowwise_adagrad, lr: 0.00003}
  dense: {name: adagrad, lr: 0.0002}
