"""Finds secrets in flags and addresses, which would be copied into run folders, logs and wandb."""

import re

_NAME = (
    r"[\w.-]*(?:passw(?:or)?d|pwd|secret|credentials?|authorization|signature"
    r"|(?:api|access|admin|auth|private|secret|wandb)[-_]?key"
    r"|(?:api|access|auth|bearer|hf|hub|session)[-_]?token)"
)
_PATTERNS = {
    "a secret flag": rf"(?:^|\s)(?:--(?P<flag>{_NAME})|-+(?:{_NAME}|token|key))(?:[\s=]|$)",
    "a secret value": rf"(?:{_NAME}|(?<![\w.-])token)\\?[\"']?\s*(?:=|:[\s\"'\\])",
    "a password in an address": r"://[^/\s]*@|(?:^|[\s=])[\w.%-]*:[^\s/@]+@\w",
    "a key in an address": r"://\S*[?&;#](?:key|sig|auth)=",
    "an access token": r"\b(?:hf_[a-z0-9]{30}|sk-[\w-]{20}|bearer\s+\S{8})",
}


def secret_in(text: str) -> str | None:
    """Returns the kind of secret that `text` seems to hold, without repeating it, or None."""
    for kind, form in _PATTERNS.items():
        if found := re.search(form, text, re.IGNORECASE):
            flag = found.groupdict().get("flag")
            return f"the secret flag --{flag}" if flag else kind
    return None
