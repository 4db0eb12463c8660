"""What a run writes to disk: its folder and its checkpoints."""
