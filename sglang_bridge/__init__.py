"""All code that depends on SGLang: the client, launcher, engine plugin and portable CPU kernels.

This file imports nothing, because SGLang loads it in every engine process. The package is internal
to specroll, except for `client.EngineClient`, `probe` and `versions`.
"""
