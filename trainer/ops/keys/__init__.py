"""The operators that turn 64-bit keys into rows. `interface` describes them."""
