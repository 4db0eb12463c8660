"""Captures the policy's hidden states, from which the draft learns."""
