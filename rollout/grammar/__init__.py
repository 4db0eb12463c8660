"""Builds the grammar of each turn, and tracks which tokens it allows at each position.

A turn is first described as a `Form`, a tree of grammar nodes. A backend writes that as a grammar
for xgrammar or llguidance, and a `Cursor` replays the sampled tokens through it.
"""
