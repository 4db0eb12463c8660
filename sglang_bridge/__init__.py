"""All that knows SGLang: client, launcher, engine plugin and portable CPU kernels.

Internal to specroll. This file imports nothing, because SGLang loads it in every engine process.
"""
