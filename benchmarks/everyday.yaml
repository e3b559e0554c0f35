# What `init` gives a log of Criteo's shape: one hashed id in each of mlperf_dcn_v2's columns,
# narrow tables, the default model, and the optimizers that it writes.
data:
  generate:
    train_rows: 524_288
    columns:
      C1: {values: 10_000_000}
      C2: {values: 39_060}
      C3: {values: 17_295}
      C4: {values: 7_424}
      C5: {values: 20_265}
      C6: {values: 3}
      C7: {values: 7_122}
      C8: {values: 1_543}
      C9: {values: 63}
      C10: {values: 10_000_000}
      C11: {values: 3_067_956}
      C12: {values: 405_282}
      C13: {values: 10}
      C14: {values: 2_209}
      C15: {values: 11_938}
      C16: {values: 155}
      C17: {values: 4}
      C18: {values: 976}
      C19: {values: 14}
      C20: {values: 10_000_000}
      C21: {values: 10_000_000}
      C22: {values: 10_000_000}
      C23: {values: 590_152}
      C24: {values: 12_973}
      C25: {values: 108}
      C26: {values: 36}
  label: label
  dense: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  in_memory: true
tables:
  C1: {rows: 10_000_000, dim: 16}
  C2: {rows: 39_060, dim: 16}
  C3: {rows: 17_295, dim: 16}
  C4: {rows: 7_424, dim: 16}
  C5: {rows: 20_265, dim: 16}
  C6: {rows: 3, dim: 16}
  C7: {rows: 7_122, dim: 16}
  C8: {rows: 1_543, dim: 16}
  C9: {rows: 63, dim: 16}
  C10: {rows: 10_000_000, dim: 16}
  C11: {rows: 3_067_956, dim: 16}
  C12: {rows: 405_282, dim: 16}
  C13: {rows: 10, dim: 16}
  C14: {rows: 2_209, dim: 16}
  C15: {rows: 11_938, dim: 16}
  C16: {rows: 155, dim: 16}
  C17: {rows: 4, dim: 16}
  C18: {rows: 976, dim: 16}
  C19: {rows: 14, dim: 16}
  C20: {rows: 10_000_000, dim: 16}
  C21: {rows: 10_000_000, dim: 16}
  C22: {rows: 10_000_000, dim: 16}
  C23: {rows: 590_152, dim: 16}
  C24: {rows: 12_973, dim: 16}
  C25: {rows: 108, dim: 16}
  C26: {rows: 36, dim: 16}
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
train: {batch_size: 8192}
optimizer:
  sparse: {name: rowwise_adagrad, lr: 0.03}
  dense: {name: adagrad, lr: 0.02}
