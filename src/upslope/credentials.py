"""Finds keys and passwords in env options, so that no file, page or message holds one.

A value is secret by its name, as in `api_key="..."`, or has a secret part by its form, as a URL
with a password does. Options are *redacted* before they are recorded, and a message is *scrubbed*
of every secret that has been redacted so far.
"""

import re
from typing import Any

SECRET = "(a secret)"
"""What is recorded in the place of a secret."""

_SECRET_NAME = re.compile(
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
"""Names such as `db_password` and `api_key`, whose values are secret whatever they look like."""
_AMBIGUOUS_NAME = re.compile(r"(^|_)(key|token|api|app_?id)s?(_?\d+)?$")
"""Names such as `wandb_key` and `hf_token`, but also `sort_key` and `pad_token`."""
_LOOKS_RANDOM = re.compile(
    r"""[A-Za-z0-9]{16}
        | (?=[A-Za-z]*\d) (?=\d*[A-Za-z]) [A-Za-z0-9]{12}
        | [A-Za-z] \d+ [A-Za-z]+ \d+ [A-Za-z]""",
    re.VERBOSE,
)
"""A long run of letters and digits, or a shorter one that mixes them as no word does."""
_HARMLESS_TOKEN = re.compile(r"[A-Z]{2,5}([-/_][A-Z]{2,5})?|[<\[].{0,18}[>\]]")
"""What a plain `token` may hold without being a secret, such as `ETH` or `<pad>`."""

_SECRETS_IN_TEXT = [
    re.compile(r"://[^\s/:]*:(?P<secret>[^\s]{1,8000})@"),  # postgresql://me:PASSWORD@host
    re.compile(r"://(?P<secret>[\w-]{16,500})@"),  # https://TOKEN@host
    re.compile(r"[?&]password=(?P<secret>[^\s&]+)"),  # In a URL, it may hold commas and quotes.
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
_FLAG_LENGTH_LIMIT = 40
"""A list's item that is this long is taken for a value, and never for the name of the next one."""
_SHORTEST_SCRUBBED = 4
"""A shorter secret would match too much other text."""

_SEQUENCE_TYPES = (list, tuple, set)
"""Only exactly these are looked into, since a subclass may not be rebuilt from its items."""

_known_secrets: set[str] = set()
"""Every secret that this process has redacted."""


def redacted(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with `SECRET` in the place of each secret, at any nesting."""
    redacted_options = {}
    for name, value in options.items():
        redacted_options[name] = _redact(value, _snake_case(name))
    return redacted_options


def withheld_options(options: dict[str, Any]) -> list[str]:
    """Name the options that were recorded without their secret."""
    return [name for name, value in options.items() if _holds_placeholder(value)]


def secret_options(options: dict[str, Any]) -> list[str]:
    """Name the options that cannot be recorded whole, and so have to be given again."""
    return withheld_options(redacted(options))


def remember_secrets(options: dict[str, Any]) -> None:
    """Note the secrets in these options, so that `scrubbed` removes them from now on."""
    redacted(options)


def scrubbed(text: str) -> str:
    """Remove every known secret from a message. An env's own error may quote its options."""
    # The longest goes first, since one secret may contain another.
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, SECRET)
    return text


def _redact(value: Any, name: str) -> Any:
    """Replace the secrets in a value that stands under this name, and remember them.

    A value with no secret is returned itself, and not as a copy.
    """
    if isinstance(value, dict):
        return _redact_dict(value, name)
    if type(value) in _SEQUENCE_TYPES:
        return _redact_sequence(value, name)
    if _is_secret(value, name):
        _remember(_as_text(value))
        return SECRET
    if isinstance(value, str):
        return _redact_text(value)
    return value


def _redact_dict(entries: dict[Any, Any], name: str) -> dict[Any, Any]:
    """Redact each value by its key. Under a name such as `credentials`, any key holds a secret."""
    is_all_secret = bool(_SECRET_NAME.search(name))
    redacted_entries = {}
    has_changed = False
    for key, value in entries.items():
        value_name = name if is_all_secret else _snake_case(key)
        redacted_entries[key] = _redact(value, value_name)
        has_changed |= redacted_entries[key] is not value
    return redacted_entries if has_changed else entries


def _redact_sequence(items: Any, name: str) -> Any:
    """Redact each item by the sequence's name, or by the flag before it: `["--password", ...]`."""
    is_all_secret = bool(_SECRET_NAME.search(name))
    redacted_items = []
    has_changed = False
    item_name = name
    for item in items:
        redacted_items.append(_redact(item, item_name))
        has_changed |= redacted_items[-1] is not item
        if _is_flag_or_header(item) and not is_all_secret:
            item_name = _snake_case(item).lstrip("_")
        else:
            item_name = name
    if not has_changed:
        return items
    return type(items)(redacted_items)


def _is_flag_or_header(item: object) -> bool:
    """Say whether a list's item may name the next one, as `--password` and `X-API-Key` do."""
    if not isinstance(item, str):
        return False
    return item == "Authorization" or ("-" in item and len(item) < _FLAG_LENGTH_LIMIT)


def _is_secret(value: object, name: str) -> bool:
    """Say whether the whole of a number or a text is a secret, given the name it stands under."""
    has_secret_name = bool(_SECRET_NAME.search(name))
    if type(value) is int:
        is_token_id = name.endswith("token")
        return has_secret_name and value >= _SMALLEST_SECRET_NUMBER and not is_token_id
    if not isinstance(value, str | bytes) or not value:
        return False
    text = value if isinstance(value, str) else _as_text(value)
    if name == "token" and _HARMLESS_TOKEN.fullmatch(text):
        return False
    return has_secret_name or bool(_AMBIGUOUS_NAME.search(name) and _LOOKS_RANDOM.search(text))


def _redact_text(text: str) -> str:
    """Replace the secret parts of a URL, a connection string or a header."""
    for pattern in _SECRETS_IN_TEXT:
        # From the end, so that a replacement does not shift the matches that are still to come.
        for match in reversed(list(pattern.finditer(text))):
            start, end = match.span("secret")
            is_already_redacted = text.startswith(SECRET, start)
            if not is_already_redacted:
                _remember(match["secret"])
                text = text[:start] + SECRET + text[end:]
    return text


def _remember(secret: str) -> None:
    """Note a secret for `scrubbed`, unless scrubbing it would garble other text."""
    if len(secret) >= _SHORTEST_SCRUBBED and secret not in SECRET:
        _known_secrets.add(secret)


def _holds_placeholder(value: Any) -> bool:
    """Say whether a value has `SECRET` or `...` where a secret should be, at any nesting."""
    if isinstance(value, dict):
        value = list(value.values())
    if type(value) in _SEQUENCE_TYPES:
        return any(_holds_placeholder(item) for item in value)
    is_pasted = value is Ellipsis  # From a suggested command's `api_key=...`.
    return is_pasted or (isinstance(value, str) and SECRET in value)


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


def _snake_case(name: object) -> str:
    """Turn `apiKey` and `X-API-Key` into `api_key` and `x_api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w]+", "_", str(name)).lower()
