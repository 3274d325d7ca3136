"""Finds keys and passwords in env options, so that no file, page or message holds one."""

import re
from typing import Any

SECRET = "(a secret)"
"""What is recorded in the place of one."""

_ALWAYS_SECRET = re.compile(
    r"""(
        password | passwd | passphrase | secret | credentials? | authorization
        | (^|_) (pass | pwd | pw | auth | cookies? | creds)
        | (api | access | secret | private | license | auth | app | client | account) _? key
        | (^ | api | access | auth | bearer | refresh | session | bot) _? token
    ) s? (_?\d+)? $""",
    re.VERBOSE,
)
_MAYBE_SECRET = re.compile(r"(^|_)(key|token)s?(_?\d+)?$")
"""Names such as `wandb_key` and `hf_token`, but also `sort_key` and `pad_token`."""
_PLAIN_WORD = re.compile(
    r"""[A-Za-z][a-z]{0,14} \d{0,2} ([_ /-] [a-z]{1,15} \d{0,2})*  # robot0_eef_pos
        | [<\[] .{0,18} [>\]]  # <pad>
        | .{0,4}""",
    re.VERBOSE,
)

_SECRETS_IN_TEXT = [
    re.compile(r"://[^\s/:]*:(?P<secret>[^\s]{1,500})@"),  # postgresql://me:PASSWORD@host
    re.compile(r"://(?P<secret>[\w-]{16,500})@"),  # https://TOKEN@host
    re.compile(
        r"(password|passwd|pwd|secret|token|api[_-]?key|accountkey|[?&](key|sig|signature|auth))"
        r"""["']?\s?[=:]\s?["']?(?P<secret>[^\s&;,"']+)""",
        re.IGNORECASE,
    ),
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"\b(?P<secret>(sk-|ghp_|github_pat_|xox[abp]-|AKIA)[\w-]{16,}|hf_[A-Za-z]{30,})"),
    re.compile(r"PRIVATE KEY-----(?P<secret>[^-]+)"),
]

_SMALLEST_SECRET_NUMBER = 1000
"""A command line reads `password=123456` as a number. `secret=7` is a guessing game's answer."""
_SHORTEST_SCRUBBED = 4
"""A shorter secret would match too much other text."""

_seen: set[str] = set()
"""Every secret that this process has met."""


def redacted(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with `SECRET` in the place of each secret, at any nesting."""
    return {name: _redacted(value, _snake_case(name)) for name, value in options.items()}


def withheld_options(options: dict[str, Any]) -> list[str]:
    """Name the options that were recorded without their secret."""
    return [name for name, value in options.items() if _holds_marker(value)]


def remember_secrets(options: dict[str, Any]) -> None:
    """From now on, `scrubbed` removes the secrets of these options."""
    redacted(options)


def scrubbed(text: str) -> str:
    """Remove every known secret from a message. An env's own error may quote its options."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, SECRET)
    return text


def _redacted(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        entries = {}
        for key, item in value.items():
            # Whatever stands under `credentials` is secret, under any key.
            inner_name = name if _ALWAYS_SECRET.search(name) else _snake_case(key)
            entries[key] = _redacted(item, inner_name)
        return value if all(entries[key] is value[key] for key in value) else entries
    if type(value) in (list, tuple, set):
        items = [_redacted(item, name) for item in value]
        is_same = all(item is given for item, given in zip(items, value, strict=True))
        return value if is_same else type(value)(items)
    if _is_secret(value, name):
        _note(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
        return SECRET
    if isinstance(value, str):
        return _redacted_text(value)
    return value


def _is_secret(value: Any, name: str) -> bool:
    if type(value) is int:
        is_count = name.endswith("s") and not name.endswith("pass")
        is_long = value >= _SMALLEST_SECRET_NUMBER
        return is_long and not is_count and bool(_ALWAYS_SECRET.search(name))
    if not isinstance(value, str | bytes) or not value:
        return False
    if _ALWAYS_SECRET.search(name):
        return True
    is_plain_word = isinstance(value, str) and _PLAIN_WORD.fullmatch(value)
    return bool(_MAYBE_SECRET.search(name)) and not is_plain_word


def _redacted_text(text: str) -> str:
    """Replace the secret parts of a URL, a connection string or a header."""
    for pattern in _SECRETS_IN_TEXT:
        for match in reversed(list(pattern.finditer(text))):
            start, end = match.span("secret")
            if not text.startswith(SECRET, start):
                _note(match["secret"])
                text = text[:start] + SECRET + text[end:]
    return text


def _note(secret: str) -> None:
    if len(secret) >= _SHORTEST_SCRUBBED and secret not in SECRET:
        _seen.add(secret)


def _holds_marker(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_marker, value.values()))
    if type(value) in (list, tuple, set):
        return any(map(_holds_marker, value))
    is_pasted = value is Ellipsis  # From a suggested command's `api_key=...`.
    return is_pasted or (isinstance(value, str) and SECRET in value)


def _snake_case(name: object) -> str:
    """Turn `apiKey` and `X-API-Key` into `api_key` and `x_api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w]+", "_", str(name)).lower()
