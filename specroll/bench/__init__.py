"""`specroll bench`, which measures the speed-up of speculation on a task and its hardware."""
