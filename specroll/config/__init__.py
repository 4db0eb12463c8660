"""A run's settings, and the YAML files that they are read from."""
