"""Lets slime's unmodified scripts run on a CPU."""
