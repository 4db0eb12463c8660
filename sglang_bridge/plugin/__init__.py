"""The engine plugin, which SGLang loads through the `sglang.srt.plugins` entry point."""

from sglang_bridge.plugin.registration import register

__all__ = ["register"]
