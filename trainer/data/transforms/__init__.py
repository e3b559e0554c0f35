"""From a file's Arrow columns to samples: labels, dense values and bags of table rows."""
