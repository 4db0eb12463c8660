"""The steps of one sync on one engine, with the specroll plugin or without it."""
