"""Blocking HTTP calls, with a deadline for the whole call and a limit on the reply's size. They never use a proxy."""

import http.client
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from urllib.parse import SplitResult, quote, urlsplit

from txi_backend.core.secrets import mask
from txi_backend.errors import RequestError

REPLY_BYTES = 256 * 2**20
SESSION_HEADER = "X-Session-ID"
"""Routers keep the requests that have one value of this header on one replica."""


class NoAnswer(RequestError):
    """The exchange failed below the level of an HTTP status."""


class TimedOut(NoAnswer):
    """The deadline passed."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict[str, str]
    """The names are in lower case."""
    chunks: Iterator[bytes]
    """The body, as it arrives."""

    def start(self) -> bytes:
        """The start of the body, which is enough for an error message."""
        body = b""
        for chunk in self.chunks:
            body += chunk
            if len(body) > 2**16:
                break
        return body


def request_headers(api_key: str | None, extra: Mapping[str, str] = {}) -> dict[str, str]:
    """The headers of a call. An extra header replaces a usual one of the same name."""
    usual = {"content-type": "application/json", "user-agent": "txi"}
    if api_key:
        usual["authorization"] = f"Bearer {api_key}"
    return usual | {name.lower(): value for name, value in extra.items()}


def get(url: str, headers: Mapping[str, str], timeout_s: float, limit: int = REPLY_BYTES) -> tuple[int, bytes]:
    """The status and the whole body of a GET. Raises `NoAnswer`."""
    with exchange(url, None, headers, timeout_s, limit) as response:
        return response.status, b"".join(response.chunks)


@contextmanager
def exchange(
    url: str, body: bytes | None, headers: Mapping[str, str], timeout_s: float, limit: int = REPLY_BYTES
) -> Iterator[Response]:
    """POST the body, or GET without one. Leaving the block closes the connection, which cancels the request."""
    parts = urlsplit(url)
    url = url.partition("?")[0]  # A query may hold a secret, so no message shows it.
    path = (quote(parts.path, "/%:@+,=") or "/") + (f"?{parts.query}" if parts.query else "")
    deadline = time.monotonic() + timeout_s
    late = TimedOut(f"{url} did not answer in full within {timeout_s:g} s")

    def chunks(response: http.client.HTTPResponse) -> Iterator[bytes]:
        size = 0
        while chunk := response.read1(2**16):
            size += len(chunk)
            if size > limit:
                raise NoAnswer(f"{url} sent more than {limit // 2**20} MiB in one reply")
            yield chunk
        if time.monotonic() >= deadline:
            raise late
        if response.length:
            raise http.client.IncompleteRead(b"")

    cleanup = ExitStack()
    try:
        connection = cleanup.enter_context(closing(_connection(parts, timeout_s)))
        connection.connect()
        # A socket's time-out starts anew with every byte, so a trickling server would never meet it.
        timer = threading.Timer(deadline - time.monotonic(), _interrupt, [connection.sock])
        timer.daemon = True
        timer.start()
        cleanup.callback(timer.cancel)
        encoded = {name: value.encode() for name, value in headers.items()}
        # A server that refuses a large body may hang up before it is all sent, and its reply says why.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request("GET" if body is None else "POST", path, body, encoded)
        response = cleanup.enter_context(connection.getresponse())
        yield Response(
            response.status, {name.lower(): value for name, value in response.getheaders()}, chunks(response)
        )
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
            raise late from None
        raise NoAnswer(mask(f"no answer from {url}: {_cause(error)}")) from None
    finally:
        cleanup.close()


def _connection(url: SplitResult, timeout_s: float) -> http.client.HTTPConnection:
    if url.scheme != "https":
        return http.client.HTTPConnection(url.hostname or "", url.port or 80, timeout=timeout_s)
    context = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return http.client.HTTPSConnection(url.hostname or "", url.port or 443, timeout=timeout_s, context=context)


@cache
def _tls_context(*trust_settings: str | None) -> ssl.SSLContext:
    """One context per choice of certificates, since loading them is too slow to repeat during a benchmark."""
    return ssl.create_default_context()


def _interrupt(sock: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # A TLS socket's own method would break its reader.


def _cause(error: Exception) -> str:
    if isinstance(error, http.client.IncompleteRead):
        return "the connection closed in the middle of the reply"
    if isinstance(error, http.client.BadStatusLine) and not isinstance(error, ConnectionError):
        return "what it sent is not HTTP"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"{getattr(error, 'verify_message', error)} (SSL_CERT_FILE names the certificates to trust)"
    if "[SSL" in str(error):
        return f"TLS failed ({getattr(error, 'reason', error)}); if the server has none, use http://"
    return getattr(error, "strerror", None) or str(error)
