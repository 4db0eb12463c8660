"""Reads drafts as their makers publish them, and says what SGLang would make of each."""
