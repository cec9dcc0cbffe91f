"""One GET to a server that txi launched. Never through a proxy, and light enough for the watchdog."""

import http.client
import re
import time
from collections.abc import Callable
from urllib.parse import urlsplit

_COUNTERS = re.compile(r"^[\w:]+(?:request_count|request_success|tokens_total|predicted_total|decode_total)\b.*$", re.M)
_IN_FLIGHT = re.compile(
    r"^[\w:]+(?:batch_current_size|requests_running|running_reqs|requests_processing)\b.* 0*[1-9][\d.]*$", re.M
)


def get(url: str, path: str, timeout_s: float, api_key: str | None = None) -> tuple[int, bytes]:
    """The status and the body. Raises OSError when no HTTP answer comes."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout_s)
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {api_key}"} if api_key else {})
        reply = connection.getresponse()
        return reply.status, reply.read(1 << 22)
    except http.client.HTTPException as error:
        raise ConnectionError(type(error).__name__) from None
    finally:
        connection.close()


def activity(url: str, api_key: str | None) -> tuple[list[str], bool]:
    """The engine's request and token counters, and whether it is working now. A server too busy to answer is."""
    try:
        metrics = get(url, "/metrics", 10, api_key)[1].decode(errors="replace")
    except OSError as error:
        return [], isinstance(error, TimeoutError)
    return sorted(_COUNTERS.findall(metrics)), bool(_IN_FLIGHT.search(metrics))


def idleness(api_key: str | None) -> Callable[[str | None], float]:
    """A function that looks at the server once more, and gives the seconds since it was last seen to be used."""
    counters, active_at = None, time.monotonic()

    def idle_for(url: str | None) -> float:
        nonlocal counters, active_at
        now, working = activity(url, api_key) if url else ([], False)
        if working or now != counters:
            counters, active_at = now, time.monotonic()
        return time.monotonic() - active_at

    return idle_for
