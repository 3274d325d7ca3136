"""Opens Optuna's database: a file in the study's folder, or the user's own server."""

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

_EXAMPLE = "postgresql://user@host/database"
_ATTEMPTS = 4
"""Commands that start together race to create the tables, and the loser has to try again."""


def local_url(folder: Path) -> URL:
    return URL.create("sqlite", database=str(folder / DATABASE))


def read_url(text: str) -> URL:
    """No message repeats the text, since a password cannot be found in one that does not parse."""
    try:
        url = make_url(text.strip())
        url.get_dialect()
    except (ArgumentError, ValueError):
        raise InputError(
            f"--storage is not a database URL that SQLAlchemy knows. Write it as {_EXAMPLE}, with "
            "any @ in a password as %40."
        ) from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("--storage names no file. Write it as sqlite:///path/to/study.db.")
    elif "@" in f"{url.host}{url.database}{''.join(url.query)}" or (
        url.password is not None and text.count("@") > 1 + (url.username or "").count("@")
    ):
        raise InputError("--storage has a stray @. In a password, write it as %40.")
    return url


@contextmanager
def opened(url: URL) -> Iterator[RDBStorage]:
    storage = _connect(url)
    try:
        yield storage
    except (SQLAlchemyError, StorageInternalError) as error:
        raise RunError(f"The study's database failed: {_reason(error, url)}") from None
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _connect(url: URL, attempts: int = _ATTEMPTS) -> RDBStorage:
    # Optuna reads the URL as a format string.
    text = url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
    waits = {"sqlite": {"timeout": 60}, "postgresql": {"connect_timeout": 10}}
    has_driver_option = url.get_driver_name() in ("pysqlite", "psycopg", "psycopg2")
    options = waits[url.get_backend_name()] if has_driver_option and not url.query else {}
    try:
        return RDBStorage(text, engine_kwargs={"pool_pre_ping": True, "connect_args": options})
    except ImportError:
        raise InputError(
            f"--storage needs the database driver {url.get_driver_name()}. Install it with pip. "
            "For PostgreSQL: pip install 'psycopg[binary]'"
        ) from None
    except Exception as error:
        if attempts > 1 and getattr(error, "statement", True):  # It could connect.
            time.sleep(0.3)
            return _connect(url, attempts - 1)
        where = url.database if url.get_backend_name() == "sqlite" else "at --storage"
        raise InputError(f"The database {where} cannot be opened: {_reason(error, url)}") from None


def _reason(error: BaseException, url: URL) -> str:
    """The driver's own words, without any password that it repeats."""
    cause = error.__cause__ if isinstance(error, StorageInternalError) else error
    text = " ".join(str(getattr(cause, "orig", cause)).split())
    given = (values for key, values in url.normalized_query.items() if "pass" in key.casefold())
    for secret in filter(None, [url.password, *(value for values in given for value in values)]):
        text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return f"{text:.500}"
