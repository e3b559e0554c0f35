"""The reader of each file format, from bytes to Arrow record batches."""
