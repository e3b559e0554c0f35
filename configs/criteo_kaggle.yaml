# Criteo's Kaggle Display Advertising Challenge.
# docs/reference/recipes.md says how to split its train.txt.
data:
  train: data/criteo/train.tsv.gz
  valid: data/criteo/valid.tsv.gz
  test: data/criteo/test.tsv.gz
  format: criteo
  label: label
  dense: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
tables:
  C1: &table {rows: 500_000, dim: 16}
  C2: *table
  C3: *table
  C4: *table
  C5: *table
  C6: *table
  C7: *table
  C8: *table
  C9: *table
  C10: *table
  C11: *table
  C12: *table
  C13: *table
  C14: *table
  C15: *table
  C16: *table
  C17: *table
  C18: *table
  C19: *table
  C20: *table
  C21: *table
  C22: *table
  C23: *table
  C24: *table
  C25: *table
  C26: *table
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
model: {name: dcn_v2}
train: {batch_size: 128, epochs: 1}
optimizer:
  sparse: {name: rowwise_adagrad, lr: 0.03}
  dense: {name: adagrad, lr: 0.02}
