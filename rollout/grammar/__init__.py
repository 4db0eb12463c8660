"""What a turn may say: its form, that form as an engine's grammar, and a cursor over it."""
