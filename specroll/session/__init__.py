"""A session's iteration: its engines, rollouts and syncs, on one rank or many."""
