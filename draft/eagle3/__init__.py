"""The EAGLE3 architecture: its config, network, loss and checkpoint formats."""
