"""Keep to an endpoint's rate limits."""

import math
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def asked_wait_s(headers: Mapping[str, str]) -> float:
    """From Retry-After in its three forms, and from OpenAI's headers once nothing remains."""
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


class Pacer:
    """A wait that one request is told holds back all of them."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._gap_s, self._next, self._lock = 60 / (requests_per_minute or math.inf), 0.0, threading.Lock()

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)

    def await_turn(self, called_off: threading.Event) -> bool:
        while not called_off.is_set():
            with self._lock:
                if (left_s := self._next - time.monotonic()) <= 0:
                    self._next = time.monotonic() + self._gap_s
                    return True
            called_off.wait(left_s)
        return False
