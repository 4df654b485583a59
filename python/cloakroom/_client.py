"""Requests on behalf of one user."""

import base64
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Self, TypeVar

from ._errors import Unauthenticated
from ._gateways import Gateways
from ._http import Request, Response

T = TypeVar("T")


class Client:
    """A password is slow to check, so it is exchanged for a token. An API key or a token is sent as it is."""

    def __init__(self, gateways: Gateways, authorization: str) -> None:
        self.gateways = gateways
        self._authorization = authorization
        self._lock = threading.Lock()
        self._token = ""
        self._renew_at = 0.0

    @classmethod
    def with_password(cls, gateways: Gateways, user: str, password: str) -> Self:
        if ":" in user:
            raise ValueError("a user whose name has a colon cannot log in by password; use an API key")
        return cls(gateways, "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode())

    @classmethod
    def with_bearer(cls, gateways: Gateways, key: str) -> Self:
        key = key.strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key has characters that no key has")
        return cls(gateways, f"Bearer {key}")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a connection holds a credential, so it cannot be pickled")

    def call(self, request: Request, read: Callable[[Response], T]) -> T:
        if self._authorization.startswith("Bearer "):
            return self._send(request, self._authorization, read)
        token = self.token()
        try:
            return self._send(request, f"Bearer {token}", read)
        except Unauthenticated:
            # A refused request did nothing, so any request may be repeated.
            return self._send(request, f"Bearer {self.token(refused=token)}", read)

    def token(self, refused: str | None = None) -> str:
        """A token that has at least half of its life left."""
        with self._lock:
            if self._token == refused or time.time() >= self._renew_at:
                asked = time.time()
                answer = self._send(Request("/v1/login", b"", {}), self._authorization, Response.json)
                self._token, self._renew_at = answer["token"], asked + answer["expires_in"] / 2
            return self._token

    def token_for_udfs(self) -> str:
        """A new token that can only tokenize and detokenize."""
        return str(
            self._send(Request("/v1/login?scope=tokenize", b"", {}), self._authorization, Response.json)["token"]
        )

    def _send(self, request: Request, authorization: str, read: Callable[[Response], T]) -> T:
        return self.gateways.call(request.with_header("Authorization", authorization), read)
