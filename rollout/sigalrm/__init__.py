"""Lets rewards, environments and tools use SIGALRM, although they run in threads."""
