"""Reads drafts in their published layouts, and reports how SGLang would handle each."""
