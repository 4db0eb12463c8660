"""Compiles a JSON schema into grammar nodes."""
