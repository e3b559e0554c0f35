"""From YAML to a validated config, and its reference page."""
