"""The gateway's problems as exceptions."""

import json


class Error(Exception):
    """The base of everything that Cloakroom raises. `status` is the HTTP status, if the gateway gave one."""

    status: int | None = None


class BadRequest(Error):
    """An error in SQL, or a value that does not fit."""


class Unauthenticated(Error):
    """The credential is missing, wrong, expired or revoked."""


class Denied(Error):
    """The policy does not allow it."""


class TimedOut(Error):
    """One of the gateway's time limits passed."""


class Conflict(Error):
    """A table or its policy changed meanwhile, or the job was killed."""


class TooLarge(Error):
    """A limit of size or memory was reached."""


class Throttled(Error):
    """Too many failed logins, or a spent quota. `retry_after` is in seconds."""

    retry_after: int | None = None


class Unavailable(Error):
    """The gateway cannot reach its catalog or storage."""


class Unreachable(Unavailable):
    """No gateway answered, or the connection broke before the answer's end."""


_BY_STATUS: dict[int, type[Error]] = {
    400: BadRequest,
    401: Unauthenticated,
    403: Denied,
    409: Conflict,
    413: TooLarge,
    429: Throttled,
    502: Unavailable,
    503: Unavailable,
    504: TimedOut,
}


def from_problem(body: bytes, status: int = 500, retry_after: str = "") -> Error:
    """Reads the RFC 9457 problem that `body` starts with. Other text is never quoted: a proxy may echo a request."""
    try:
        problem, _ = json.JSONDecoder().raw_decode(body.decode(errors="replace"))
        status, detail = int(problem["status"]), str(problem["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"the server failed with HTTP status {status}, and did not say why"
    error = _BY_STATUS.get(status, Error)(detail)
    error.status = status
    if isinstance(error, Throttled) and retry_after.isdecimal():
        error.retry_after = int(retry_after)
    return error
