"""Opens Optuna's database: a file in the study's folder, or the user's own server.

The server's URL may hold a password, which no message from here repeats.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from upslope.errors import InputError, RunError

DATABASE = "study.db"

_RETRIES = 3
"""Commands that start together race to create the tables, and the loser has to try again."""
_RETRY_SECONDS = 0.3

_TIMEOUTS = {
    "pysqlite": {"timeout": 60},
    "psycopg": {"connect_timeout": 10},
    "psycopg2": {"connect_timeout": 10},
}
"""By driver, the option that sets how many seconds to wait for a lock or for the server."""


def local_url(folder: Path) -> URL:
    """Return the URL of the SQLite file in a study's folder."""
    return URL.create("sqlite", database=str(folder / DATABASE))


def read_url(text: str) -> URL:
    """Parse the value of `--storage`, or raise `InputError`.

    No message repeats the text, since a password cannot be found in a URL that does not parse.
    """
    try:
        url = make_url(text.strip())
        url.get_dialect()  # It raises if SQLAlchemy does not know this kind of database.
    except (ArgumentError, ValueError):
        raise InputError(
            "--storage is not a database URL that SQLAlchemy knows. Write it as "
            "postgresql://user@host/database, with any @ in a password as %40."
        ) from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("--storage names no file. Write it as sqlite:///path/to/study.db.")
    elif _has_stray_at_sign(text, url):
        raise InputError("--storage has a stray @. In a password, write it as %40.")
    return url


@contextmanager
def open_database(url: URL) -> Iterator[RDBStorage]:
    """Connect to the database for the block. If it fails within the block, raise `RunError`."""
    storage = _connect(url)
    try:
        yield storage
    except (SQLAlchemyError, StorageInternalError) as error:
        raise RunError(f"The study's database failed: {_describe(error, url)}") from None
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _has_stray_at_sign(text: str, url: URL) -> bool:
    """Return whether the URL has an `@` where none belongs, as in `user:p@ss@host/db`.

    An `@` in a password should be written as `%40`. Otherwise the rest of the password is parsed as
    part of the host or the database, and an error message could print it.
    """
    after_login = f"{url.host}{url.database}{''.join(url.query)}"
    if "@" in after_login:
        return True
    # One `@` ends the login, and the user's name may have more, as an email address does.
    expected_count = 1 + (url.username or "").count("@")
    return url.password is not None and text.count("@") > expected_count


def _connect(url: URL) -> RDBStorage:
    """Connect, and create Optuna's tables if they are missing. Raises `InputError` on failure."""
    # Optuna reads the URL as a format string, so any braces in it are doubled.
    text = url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
    driver_options = {}
    if not url.query:  # Otherwise the user has given the driver's options.
        driver_options = _TIMEOUTS.get(url.get_driver_name(), {})
    engine_options = {"pool_pre_ping": True, "connect_args": driver_options}

    retries_left = _RETRIES
    while True:
        try:
            return RDBStorage(text, engine_kwargs=engine_options)
        except ImportError:
            raise InputError(
                f"--storage needs the database driver {url.get_driver_name()}. Install it with "
                "pip. For PostgreSQL: pip install 'psycopg[binary]'"
            ) from None
        except Exception as error:
            # The error may come from another command that is creating the tables at this moment,
            # and is then worth a retry. A failure to connect is not. SQLAlchemy's error for that
            # has an empty `statement`, since no SQL was run.
            may_be_a_race = bool(getattr(error, "statement", True))
            if not may_be_a_race or retries_left == 0:
                where = url.database if url.get_backend_name() == "sqlite" else "at --storage"
                reason = _describe(error, url)
                raise InputError(f"The database {where} cannot be opened: {reason}") from None
        retries_left -= 1
        time.sleep(_RETRY_SECONDS)


def _describe(error: BaseException, url: URL) -> str:
    """Return the driver's own words for the error, on one line, and without the URL's passwords."""
    cause = error.__cause__ if isinstance(error, StorageInternalError) else error
    driver_error = getattr(cause, "orig", cause)
    text = " ".join(str(driver_error).split())
    for password in _passwords_in(url):
        if password:
            text = text.replace(password, "***").replace(quote(password, safe=""), "***")
    return f"{text:.500}"


def _passwords_in(url: URL) -> list[str]:
    """List the URL's passwords: the login's, and any in its query, as in `?sslpassword=...`."""
    passwords = []
    if url.password is not None:
        passwords.append(url.password)
    for key, values in url.normalized_query.items():
        if "pass" in key.casefold():
            passwords.extend(values)
    return passwords
