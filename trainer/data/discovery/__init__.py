"""From the names in a config to checked data files."""
