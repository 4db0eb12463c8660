"""Finds where a model's loader puts each checkpoint tensor, by running it without writing.

The loader is given tensors that have a shape and no data, and each write that it attempts is
recorded and skipped. Nothing here knows an architecture, or imports SGLang.
"""
