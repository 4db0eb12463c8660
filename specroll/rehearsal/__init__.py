"""Implements `specroll slime-run --rehearse`. A real run imports none of this."""
