"""A model's chat template, its tokens and its syntax of tool calls."""
