"""Finds keys and passwords in env options, so that no file, page or message holds one."""

import re
from typing import Any

SECRET = "(a secret)"
"""What is recorded in the place of one."""

_ALWAYS_SECRET = re.compile(
    r"""(
        (password | passwd | passphrase | secret | credential | authorization | cookie) s?
        | webhook (_url)?
        | (^|_) (pass | pwd | pw | auth | creds)
        | (api | access | secret | private | license | auth | app | client | account)
            _? key (s | _id)?
        | (^ | api | access | auth | bearer | refresh | session | bot) _? token
    ) (_?\d+)? $""",
    re.VERBOSE,
)
_MAYBE_SECRET = re.compile(r"(^|_)(key|token|api|app_?id)s?(_?\d+)?$")
"""Names such as `wandb_key` and `hf_token`, but also `sort_key` and `pad_token`."""
_LOOKS_RANDOM = re.compile(
    r"""[A-Za-z0-9]{16}
        | (?=[A-Za-z]*\d) (?=\d*[A-Za-z]) [A-Za-z0-9]{12}
        | [A-Za-z] \d+ [A-Za-z]+ \d+ [A-Za-z]""",
    re.VERBOSE,
)
_TICKER_OR_MARK = re.compile(r"[A-Z]{2,5}([-/_][A-Z]{2,5})?|[<\[].{0,18}[>\]]")
"""What a plain `token` may hold without being a secret, such as `ETH` or `<pad>`."""

_SECRETS_IN_TEXT = [
    re.compile(r"://[^\s/:]*:(?P<secret>[^\s]{1,500})@"),  # postgresql://me:PASSWORD@host
    re.compile(r"://(?P<secret>[\w-]{16,500})@"),  # https://TOKEN@host
    re.compile(r"(/webhooks/|hooks\.slack\.com/services/|/bot\d+:)(?P<secret>[\w/-]+)"),
    re.compile(
        r"(password|passwd|pwd|secret|token|api[_-]?key|accountkey"
        r"|[?&](key|sig|signature|auth|appid))"
        r"""["']?\s?[=:]\s?["']?(?P<secret>[^\s&;,"']+)""",
        re.IGNORECASE,
    ),
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"\b(?P<secret>(sk-|ghp_|github_pat_|xox[abp]-|AKIA)[\w-]{16,}|hf_[A-Za-z]{30,})"),
    re.compile(r"PRIVATE KEY-----(?P<secret>[^-]+)"),
]

_SMALLEST_SECRET_NUMBER = 1000
"""A command line reads `password=123456` as a number. `secret=7` is a guessing game's answer."""
_LONGEST_NAME = 40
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


def secret_options(options: dict[str, Any]) -> list[str]:
    """Name the options that cannot be recorded whole, and so have to be given again."""
    return withheld_options(redacted(options))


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
        items, inner_name = [], name
        for item in value:
            items.append(_redacted(item, inner_name))
            # A flag or a header names the next item, as in ["--password", "..."].
            names_next = isinstance(item, str) and "-" in item and len(item) < _LONGEST_NAME
            names_next = names_next or (isinstance(item, str) and item == "Authorization")
            is_free = not _ALWAYS_SECRET.search(name)
            inner_name = _snake_case(item).lstrip("_") if names_next and is_free else name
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
        is_long = value >= _SMALLEST_SECRET_NUMBER
        return is_long and not name.endswith("token") and bool(_ALWAYS_SECRET.search(name))
    if not isinstance(value, str | bytes) or not value:
        return False
    text = value if isinstance(value, str) else value.decode(errors="replace")
    if _ALWAYS_SECRET.search(name):
        return not (name == "token" and _TICKER_OR_MARK.fullmatch(text))
    return bool(_MAYBE_SECRET.search(name) and _LOOKS_RANDOM.search(text))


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
