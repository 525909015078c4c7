"""Many clients at once against a real server, some of them leaving in mid-reply."""

import asyncio
import json
import random
import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
import psutil
from runs import PROGRAM

CLIENTS, LEAVING_SHARE, REPLAYED = 64, 0.15, 60
PRESETS = ("greedy", "sampling", "beam", "chat")


@contextmanager
def running_server(*arguments: Any) -> Iterator[tuple[str, psutil.Popen]]:
    with psutil.Popen([*PROGRAM, "serve", *arguments, "--port=0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            yield f"{address[0]}/v1/chat/completions", server
        finally:
            server.terminate()


class Soak:
    def __init__(self, url: str, words: Sequence[str]) -> None:
        self._url, self._words, self._random = url, words, random.Random(0)
        self.outcomes, self.finished = Counter[str](), list[dict[str, Any]]()

    async def client(self, http: httpx.AsyncClient, until: float) -> None:
        while time.monotonic() < until:
            at, preset = self._random.randrange(len(self._words) - 40), self._random.choice(PRESETS)
            message = {"role": "user", "content": " ".join(self._words[at : at + 40])}
            body = {"messages": [message], "preset": preset, "seed": at, "max_tokens": 24}
            try:
                outcome = await self._ask(http, body, leaves=self._random.random() < LEAVING_SHARE)
            except (httpx.HTTPError, KeyError) as error:
                outcome = repr(error)
            self.outcomes[outcome] += 1

    async def _ask(self, http: httpx.AsyncClient, body: dict[str, Any], leaves: bool) -> str:
        started, first, text = time.monotonic(), None, ""
        async with http.stream("POST", self._url, json=body | {"stream": True}) as response:
            if response.status_code != 200:
                await asyncio.sleep(float(response.headers["Retry-After"]))
                return str(response.status_code)
            async for line in response.aiter_lines():
                if line == "data: [DONE]":
                    seconds = time.monotonic() - started
                    self.finished.append({"body": body, "text": text, "first_s": first or seconds, "whole_s": seconds})
                    return "answered"
                text += json.loads(line[6:])["choices"][0]["delta"].get("content", "") if line else ""
                if text and leaves:
                    return "left"
                first = first or (time.monotonic() - started if text else None)
        return "cut off"

    async def run(self, seconds: float, server: psutil.Process) -> list[int]:
        """Returns the server's resident MiB after each tenth of the time."""
        async with httpx.AsyncClient(timeout=120, limits=httpx.Limits(max_connections=None), trust_env=False) as http:
            clients = asyncio.gather(*(self.client(http, time.monotonic() + seconds) for _ in range(CLIENTS)))
            resident = [await asyncio.sleep(seconds / 10) or server.memory_info().rss >> 20 for _ in range(10)]
            await clients
        return resident


def soak(model: str, words: Sequence[str], seconds: float) -> dict[str, Any]:
    """The cache and the queue are small, so that both fill. Afterwards some requests are sent again, alone."""
    with running_server(model, "--quantize=int8", "--cache-gib=0.25", "--max-queue=24") as (url, server):
        load = Soak(url, words)
        resident = asyncio.run(load.run(seconds, server))
        again = random.Random(0).sample(load.finished, min(REPLAYED, len(load.finished)))
        alone = [httpx.post(url, json=reply["body"], timeout=120, trust_env=False).json() for reply in again]
    latencies = {
        f"{name}_p{percent}": round(float(np.percentile([reply[name] for reply in load.finished], percent)), 2)
        for name in ("first_s", "whole_s")
        for percent in (50, 99)
    }
    differ = sum(a["choices"][0]["message"]["content"] != b["text"] for a, b in zip(alone, again, strict=True))
    return {
        "outcomes": load.outcomes,
        "sent_again": len(again),
        "differ": differ,
        "resident_mib": resident,
        **latencies,
    }
