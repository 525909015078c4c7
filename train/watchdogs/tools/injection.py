"""The faults of a drill. They are injected by wrapping methods, so the trainer itself contains no drill code."""

import base64
import ctypes
import json
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pangu_dialogue.train.launcher.network_namespaces import INTERFACE, limit_arguments

SLOWDOWN_STEPS = 60
PLAN_OPTION, RETEST_OPTION = "--plan=", "--retest"


class Fault(NamedTuple):
    """`event` is the kind of event that should report the fault. After a `lasting` one, the rank must be excluded.

    `hosts` is the number of virtual hosts that a network fault needs.
    """

    event: str
    description: str
    lasting: bool = False
    hosts: int = 0


FAULTS = {
    "kill": Fault("crash", "SIGKILL, as from a lack of memory"),
    "segfault": Fault("crash", "A segmentation fault"),
    "exception": Fault("crash", "An exception in Python"),
    "exit": Fault("crash", "An early exit with status 0"),
    "sleep": Fault("hang", "An endless sleep"),
    "sigstop": Fault("hang", "SIGSTOP"),
    "gil": Fault("hang", "Native code that never releases Python's GIL"),
    "mismatch": Fault("hang", "A collective that the others do not call"),
    "slow": Fault("straggler", "Computing 25% slower"),
    "bit_flip": Fault("corruption", "One flipped bit in a weight"),
    "nan_gradient": Fault("corruption", "A gradient that is NaN, once"),
    "cut_link": Fault("hang", "A cut cable between two hosts", lasting=True, hosts=2),
    "slow_link": Fault("straggler", "A cable that slows to 100 Mbit/s, among three hosts", hosts=3),
    "bad_device": Fault("corruption", "A device that miscalculates from now on", lasting=True),
    "slow_device": Fault("straggler", "A device that is four times slower from now on", lasting=True),
}


class FaultPlan(NamedTuple):
    """Which faults to inject into `rank`, and at which steps. Each leaves a file with its time in `folder`."""

    rank: int
    steps: dict[str, int]
    folder: str

    def as_option(self) -> str:
        """Encoded, because the option may pass through the shells of other hosts."""
        return PLAN_OPTION + base64.urlsafe_b64encode(json.dumps(self).encode()).decode()

    @classmethod
    def from_option(cls, option: str) -> "FaultPlan":
        return cls(*json.loads(base64.urlsafe_b64decode(option.removeprefix(PLAN_OPTION))))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with `wrapper`, which is called with the original function and then its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def degrade_device(name: str) -> None:
    """Make a lasting fault show in this process's measurements of its device. Other faults change nothing."""
    from pangu_dialogue.train.backend import probes

    if name == "bad_device":
        _wrap(probes, "canary_result", lambda compute, *arguments: compute(*arguments) * 1.01)
    if name == "slow_device":
        _wrap(probes, "matmul_flops_per_s", lambda time_it, *arguments: time_it(*arguments) / 4)


class FaultInjector:
    """Injects each fault of the plan at its step. The file that a fault leaves stops it from repeating on resume."""

    def __init__(self, plan: FaultPlan) -> None:
        from pangu_dialogue.train.backend.engine import TrainingEngine
        from pangu_dialogue.train.backend.stopwatch import Stopwatch
        from pangu_dialogue.train.watchdogs.hang.heartbeat import Heartbeat

        self._folder, self._faults = Path(plan.folder), {step: name for name, step in plan.steps.items()}
        self._step, self._slowdown, self._slow_until_step, self._compute_s, self._delay_s = 0, 0.0, 0.0, 0.0, 0.0
        _wrap(Heartbeat, "enter", self._record_step)
        _wrap(Stopwatch, "stop", self._record_compute_time)
        _wrap(TrainingEngine, "forward_backward", self._forward_backward)

    def _record_step(self, enter: Callable[..., None], heartbeat: Any, phase: str, step: int) -> None:
        self._step = step
        enter(heartbeat, phase, step)

    def _record_compute_time(self, stop: Callable[..., Any], stopwatch: Any) -> Any:
        times = stop(stopwatch)
        self._compute_s = times.compute_s - self._delay_s
        return times

    def _forward_backward(self, forward_backward: Callable[..., Any], engine: Any, *arguments: Any) -> Any:
        name = self._faults.get(self._step)
        if name and not (self._folder / name).exists():
            (self._folder / name).write_text(str(time.time()))
            self._inject(name, engine)
        self._delay_s = self._slowdown * self._compute_s * (self._step < self._slow_until_step)
        time.sleep(self._delay_s)
        return forward_backward(engine, *arguments)

    def _inject(self, name: str, engine: Any) -> None:
        import torch

        from pangu_dialogue.train.backend import internals

        weight = max(engine.objective.parameters(), key=internals.full_numel)
        match name:
            case "kill" | "sigstop":
                os.kill(os.getpid(), signal.SIGKILL if name == "kill" else signal.SIGSTOP)
            case "segfault":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            case "exception":
                raise RuntimeError("a drill's exception")
            case "exit":
                os._exit(0)
            case "sleep":
                time.sleep(86_400)
            case "gil":
                while True:
                    ctypes.PyDLL(None).sleep(86_400)
            case "mismatch":
                torch.distributed.broadcast(torch.zeros(3, device=engine.job.device), src=0)
            case "cut_link":
                subprocess.run(["ip", "link", "set", INTERFACE, "down"], check=True)
            case "slow_link":
                subprocess.run(["tc", *limit_arguments(INTERFACE, 100)], check=True)
            case "slow":
                self._slowdown, self._slow_until_step = 0.25, self._step + SLOWDOWN_STEPS
            case "slow_device":
                self._slowdown, self._slow_until_step = 3.0, float("inf")
            case "bit_flip":
                internals.local_weights(weight).view(-1).view(torch.uint8)[0] ^= 1
            case "nan_gradient":
                # On an activation, so that it flows into the gradients as a real fault would.
                def on_output(module: Any, inputs: Any, output: Any) -> None:
                    forward_hook.remove()
                    output.register_hook(lambda gradient: gradient * torch.nan)

                forward_hook = engine.objective.network.get_input_embeddings().register_forward_hook(on_output)
        degrade_device(name)
