"""Stay within an endpoint's rate limits when several threads send requests."""

import math
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def requested_wait_s(headers: Mapping[str, str]) -> float:
    """The longest wait that a response asks for, in Retry-After or in OpenAI's x-ratelimit headers."""
    waits = [0.0]
    for name, unit_s in (("retry-after", 1), ("retry-after-ms", 0.001)):
        with suppress(KeyError, ValueError):
            waits.append(float(headers[name]) * unit_s)
    with suppress(KeyError, ValueError, OverflowError):
        waits.append(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    for kind in ("requests", "tokens"):
        if headers.get(f"x-ratelimit-remaining-{kind}") == "0":
            parts = re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)", headers.get(f"x-ratelimit-reset-{kind}", ""))
            waits.append(sum(float(number) * _UNITS_S[unit or "s"] for number, unit in parts))
    return max(filter(math.isfinite, waits))


class RateLimiter:
    """Spaces requests evenly, and can pause all threads at once."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._gap_s = 60 / (requests_per_minute or math.inf)
        self._next_request_time = 0.0
        self._lock = threading.Lock()

    def pause(self, seconds: float) -> None:
        with self._lock:
            self._next_request_time = max(self._next_request_time, time.monotonic() + seconds)

    def acquire(self, stop: threading.Event) -> bool:
        """Block until the caller may send a request. False if `stop` is set first."""
        while not stop.is_set():
            with self._lock:
                if (wait_s := self._next_request_time - time.monotonic()) <= 0:
                    self._next_request_time = time.monotonic() + self._gap_s
                    return True
            stop.wait(wait_s)
        return False
