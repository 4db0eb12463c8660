"""The one rule for what a secret is, which keeps keys out of tokens, run folders, logs and wandb.

`secret_in` checks a setting, which can be refused. `masked` cleans any text. That may be training
data, so a name such as `password` is not enough there. Every pattern takes linear time.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

HIDDEN = "HIDDEN"
_LONGEST_SECRET = 16_384

# Names are matched in snake case.
_SURE_NAME = re.compile(
    r"(passw(or)?d|passphrase|pwd|secret|credential|authorization|signature"
    r"|(api|access|admin|auth|private|secret|wandb|subscription)_?key"
    r"|(api|access|auth|bearer|hf|hub|session)_?token)s?(_|\d*$)|^token$"
)
_LIKELY_NAME = re.compile(
    r"((^|_)(keys?|pass|pw|pat|auth|cookies?|dsn|sig|jwt|appid|webhook(_url)?)|token)(_id|_?\d+)?$"
)
_INNOCENT_NAME = re.compile(
    r"(^|_)(input|label|metadata|multimodal|tool|prompt|answer|reward|teacher|checker|sort|primary"
    r"|foreign|partition|cache|public|idempotency)_keys?$"
    r"|(^|_)(bos|eos|eod|pad|unk|sep|cls|mask|stop|start|end|special|think|image|per|max|first|last"
    r"|next|page|pagination|continuation)_?token(_id)?$"
    r"|_(file|path|dir|name|env|var|type|mode|method|helper|length|stdin|region|namespace)$"
    r"|^(old)?pwd$|^no_"
)

_REFERENCE = r"\$\{?[A-Z_][A-Z0-9_]*+\}?"
# A switch, a count, a file or a variable's name holds no secret, whatever it is called.
_HARMLESS = re.compile(
    rf"\d{{0,3}}|(?i:true|false|none|null)|{_REFERENCE}|[~.]*/[a-z0-9_./-]*"
    r"|[\w~./-]+\.(json|pem|key|txt|ya?ml)"
)
# Such a value occurs in innocent text too.
_WORD = re.compile(r".{0,5}|[A-Za-z]{0,8}|\d{0,8}|placeholder|not.needed", re.DOTALL)
_PLACEHOLDER = re.compile(r"(?i)(your|my|insert|api|access)[a-z_-]*(key|token|password|here)|x+")
_RANDOM = re.compile(r"(?=.*\d).{7}|.*[A-Za-z]{16}")

_ISSUED_KEY = (
    r"(?<![A-Za-z0-9_-])(?P<value>(?:hf|gh[pousr]|ntn|gsk|npm|[sr]k_live)_[A-Za-z0-9]{24,}+"
    r"|(?:sk-|xox[abeprs]-|xapp-|glpat-|tvly-|pplx-|xai-|github_pat_|wandb_v1_|AIza)"
    r"(?=[\w-]{0,60}?[A-Za-z0-9]{16})[\w-]{20,}+|bot\d{6,12}:[\w-]{30,}+)"
)
_IN_ANY_TEXT = [
    re.compile(form, re.ASCII)
    for form in (
        _ISSUED_KEY,
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<value>[\w/-]{30,}+)",
        r"://[\w.%+-]{0,256}+:(?P<value>[^\s/?\"'<>{}$]{1,256})@",
        r"://(?P<value>\w{20,256}+)@",
        r"(?i:bearer |(?:authorization|api[-_]?key|-token|-key(?<!cache-key)(?<!primary-key))"
        r"\\?[\"']?: ?\\?[\"']?(?:basic |token )?)(?=[\w+/.~-]{0,64}?\d|[A-Za-z]{16})"
        r"(?P<value>[\w+/.~-]{16,}+=*+)",
    )
]
_QUERY = re.compile(r"[?&](?:amp;)?([\w-]{1,64}+)=([\w%+/.~:!*@=-]++)(?![(\[])", re.ASCII)
_ADDRESS_PASSWORD = re.compile(r"(?:^|[\s,])[\w+:]++(?<=:)//[^\s/:@]*+:([^\s/?]+)@")
_LOGIN = re.compile(
    rf"://(?!git@|[^/\s:]*+:{_REFERENCE}@)[^/\s@]*+@"
    r"|(?:^|[\s=])[\w.%-]*+:[^\s/@=]++@(?!sha256:|latest)\w"
)
# A flag, an assignment, a JSON entry or a header. `module:function` is none of them.
_PAIR = re.compile(
    r"(?<![\w.-])(?=(?P<name>(?P<dashes>-*+)[\w.-]++)"
    r"(?:\\?[\"']?\s*+(?:=|:(?=[\s\"'\\]))|(?<=-key):|(?<=-token):|(?<=authorization):|(?P<gap>\s))"
    r"[\s\"'\\\[]{0,9}+(?:(?:bearer|basic|token)\s)?(?P<value>[^\s\"'\\&,]{0,256}))",
    re.IGNORECASE,
)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name.lstrip("-")).lower()


def is_secret_name(name: str) -> bool:
    """Whether a variable, flag, header or field of this name is likely to hold a secret."""
    name = snake_case(name)
    is_likely = _SURE_NAME.search(name) or _LIKELY_NAME.search(name)
    return bool(is_likely) and not _INNOCENT_NAME.search(name)


def _is_secret_setting(name: str, value: str) -> bool:
    if not is_secret_name(name) or _HARMLESS.fullmatch(value) or value.startswith("--"):
        return False
    is_sure = _SURE_NAME.search(snake_case(name)) or re.fullmatch(r"-+(.*token|key)", name)
    return bool(is_sure or (name.isupper() and "_" in name) or _RANDOM.match(value))


def _spellings(value: str) -> str:
    """Returns a pattern for `value`, with any of its characters escaped for a URL or a string."""
    parts = []
    for char in value:
        forms = [re.escape(char)]
        if not (char.isascii() and char.isalnum()):
            encoded = "".join(f"%(?:25)?{byte:02x}" for byte in os.fsencode(char))
            escaped = re.escape({"\n": "n", "\t": "t"}.get(char, char))
            forms += [rf"(?i:{encoded}|\\u{ord(char):04x})", rf"\\{escaped}"]
            forms += [r"\+"] * (char == " ")
        parts.append(f"(?:{'|'.join(forms)})")
    return "".join(parts)


@lru_cache(4096)
def _patterns_of(name: str, value: str) -> tuple[re.Pattern[str], ...]:
    """Returns patterns for the secrets in an environment variable."""
    value = value.strip()
    secrets = set(_ADDRESS_PASSWORD.findall(value))
    patterns = []
    if is_secret_name(name) and not _HARMLESS.fullmatch(value):
        # It may be a list of keys, or follow a word such as Bearer.
        secrets |= {value, *re.findall(r"[^\s,;]{16,}", value)}
        if _WORD.fullmatch(value):
            patterns.append(rf"{re.escape(name)}\W{{1,6}}(?P<value>{_spellings(value)})")
    patterns += [f"(?P<value>{_spellings(one)})" for one in secrets if not _WORD.fullmatch(one)]
    return tuple(map(re.compile, patterns))


def _is_example(value: str) -> bool:
    return bool(_WORD.fullmatch(value) or _PLACEHOLDER.fullmatch(value))


def _spans(text: str, variables: Mapping[str, str]) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each secret in `text`. They may overlap."""
    for name, value in (*os.environ.items(), *variables.items()):
        for pattern in _patterns_of(name, value):
            yield from (found.span("value") for found in pattern.finditer(text))
    for pattern in _IN_ANY_TEXT:
        for found in pattern.finditer(text):
            if not _is_example(found["value"]):
                yield found.span("value")
    for found in _QUERY.finditer(text):
        name, value = found.groups()
        is_long = len(value) >= 16 or snake_case(name) != "key"  # a key may be a record's
        if is_long and not _is_example(value) and _is_secret_setting(name, value):
            yield found.span(2)


def masked(
    text: str, max_chars: int | None = None, variables: Mapping[str, str] | None = None
) -> str:
    """Returns `text` with `HIDDEN` in place of each secret.

    Those are the values of the environment's secret variables, keys in the formats of well-known
    services, and the credentials in addresses and headers.

    Args:
        text: Any text. It must not have been cut, since half a key is not recognized.
        max_chars: Return only this much of `text`, at a cost that does not grow with the rest.
        variables: More environment variables, such as those of a child process.
    """
    limit = len(text) if max_chars is None else max_chars
    parts, done = [], 0
    for start, end in sorted(_spans(text[: limit + _LONGEST_SECRET], variables or {})):
        if done <= start < limit:
            parts += [text[done:start], HIDDEN]
        if start < limit:
            done = max(done, end)
    return "".join([*parts, text[done:limit]])


def secret_in(text: str) -> str | None:
    """Returns the kind of secret that a setting seems to hold, without repeating it, or None."""
    for pair in _PAIR.finditer(text):
        is_pair = pair["dashes"] or not pair["gap"]
        if is_pair and _is_secret_setting(pair["name"], pair["value"]):
            return f"the secret flag {pair['name']}" if pair["dashes"] else "a secret value"
    if _LOGIN.search(text):
        return "a password in an address"
    # A short password may equal an innocent setting by chance.
    if any(end - start >= 16 for start, end in _spans(text, {})):
        return "an access token"
    return None
