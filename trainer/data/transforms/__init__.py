"""From a file's columns to samples: labels, dense values and bags of table rows."""
