"""Between steps, choose how the next step's collectives run: with OptCC if a link is slow, or as the tuner decides."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import xxhash

from pangu_dialogue.folders import cache_folder
from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.collectives.choices import ALL_REDUCE
from pangu_dialogue.train.collectives.router import MIN_ROUTED_BYTES, Router
from pangu_dialogue.train.collectives.slow_links import SlowLinkDetector
from pangu_dialogue.train.collectives.tuner import Tuner
from pangu_dialogue.train.config import CollectivesConfig
from pangu_dialogue.train.run.log import RunLog

_MIN_SERVERS = 3


def optcc_obstacle(zero_stage: int, servers: int) -> str | None:
    """Why OptCC cannot be used, or None if it can."""
    if zero_stage == 3:
        return "ZeRO-3 has no all-reduce of gradients. Set train.zero_stage to 2 or less to use it"
    if servers < _MIN_SERVERS:
        return f"it takes {_MIN_SERVERS} hosts to tell which link is slow, and to go past it"
    return None


class CollectivesController:
    def __init__(
        self,
        config: CollectivesConfig,
        job: DistributedJob,
        zero_stage: int,
        log: RunLog,
        slow_phase: Callable[[str, int], AbstractContextManager[None]],
        stack: ExitStack,
    ) -> None:
        self._job, self._log, self._slow_phase, self._step = job, log, slow_phase, 0
        kind = torch.cuda.get_device_name() if job.device.type == "cuda" else "cpu"
        places = job.share([job.rank.node, socket.gethostname(), kind])
        nodes = [node for node, *_ in places]
        self._servers = [[rank for rank in range(len(nodes)) if nodes[rank] == node] for node in dict.fromkeys(nodes)]
        self._router, self._link_detector, self._tuner = Router(job, self._servers), None, None
        if config.optcc and (obstacle := optcc_obstacle(zero_stage, len(self._servers))):
            job.say(f"Warning: collectives.optcc does nothing here, because {obstacle}.")
        elif config.optcc:
            self._link_detector = SlowLinkDetector(job, self._servers, config.probe_every_steps)
            if zero_stage:
                job.say(
                    f"Under ZeRO-{zero_stage}, OptCC carries the gradients. The weights' all-gather stays as it is."
                )
        if config.tune and job.rank.count == 1:
            job.say("Warning: collectives.tune does nothing with one rank.")
        elif config.tune and zero_stage == 3:
            job.say("Warning: collectives.tune does nothing under ZeRO-3, whose collectives overlap one another.")
        elif config.tune:
            cluster = xxhash.xxh3_64_hexdigest(repr((places, torch.__version__)).encode())
            self._tuner = Tuner(
                job,
                self._router,
                cache_folder() / "collectives" / cluster,
                self._report,
                lambda: slow_phase("tuning", self._step),
            )
        stack.push(self._close)

    def routing(self) -> AbstractContextManager[None]:
        """Use this only around a step. A save's collectives are too rare to tune, and would look like a slow link."""
        if not (self._link_detector or self._tuner):
            return nullcontext()
        return internals.rerouted_collectives(self._router.run, MIN_ROUTED_BYTES, self._job.stopwatch.communicating)

    def after_step(self, step: int) -> dict[str, float]:
        """Returns that step's metrics."""
        self._step, timings = step, self._router.take_timings()
        was_slow = self._router.slow_links
        all_reduce_s = sum(seconds for key, seconds in timings.items() if key.collective == ALL_REDUCE)
        if self._link_detector and self._link_detector.is_due(step, all_reduce_s):
            with self._slow_phase("link test", step):
                self._router.slow_links = self._link_detector.probe(step)
        if (slow := self._router.slow_links) != was_slow:
            ranks = [rank for server in slow.servers for rank in self._servers[server]] if slow else []
            message = "The links have healed, so OptCC is off again."
            if slow:
                message = f"Rank {', '.join(map(str, ranks))}: {slow.slowdown:.1f} times slower links. OptCC is on."
            self._report(message, optcc=bool(slow), slow_ranks=ranks)
        if self._tuner and not was_slow:  # With OptCC on, the timings do not measure the tuner's choices.
            self._tuner.after_step(timings)
        calls, self._router.optcc_calls = self._router.optcc_calls, 0
        return {"optcc_all_reduces": calls} if self._link_detector else {}

    def _report(self, message: str, **details: Any) -> None:
        self._log.event("collectives", self._step, message=message, **details)
        self._job.say(message)

    def _close(self, _: object, error: BaseException | None, __: object) -> None:
        """After a fault, the saved table keeps its `on_trial` entry, so that later runs avoid that choice."""
        if self._tuner and not isinstance(error, RuntimeError):
            self._tuner.close()
        if error is None:
            self._router.switch({})
