"""From the paths in a config to checked data files. `finding.find_data` is the entry point."""
