"""What a run stores: its folder, its checkpoints, and values for its other processes."""
