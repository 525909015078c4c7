"""One of the ranks of collectives.py."""

import json
import sys
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch

from pangu_dialogue.folders import write_json
from pangu_dialogue.train.backend.process_group import DistributedJob, joined_job
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.collectives.choices import ALL_REDUCE, DEFAULT, Choice, Key, space_of
from pangu_dialogue.train.collectives.router import Router
from pangu_dialogue.train.collectives.slow_links import SlowLinkDetector
from pangu_dialogue.train.collectives.tuner import Tuner
from pangu_dialogue.train.launcher.network_namespaces import VirtualHosts
from pangu_dialogue.train.simulator import astra_files
from pangu_dialogue.train.simulator.calibration import Timings, write_calibration
from pangu_dialogue.train.simulator.measuring import measure_timings, time_collective
from pangu_dialogue.train.simulator.training_pass import simulate

MIB, ROUNDS, TUNING_STEPS = 2**20, 5, 100
OPTCC_BYTES, TUNED_BYTES = 8 * MIB, (MIB // 4, 2 * MIB)
CALIBRATION_MIB, PREDICTED_MIB = 6, (2, 12)


class Ranks:
    def __init__(self, job: DistributedJob, folder: Path, hosts: VirtualHosts, slow_rank: int, megabits: float) -> None:
        self.job, self.folder, self.hosts, self.slow_rank, self.megabits = job, folder, hosts, slow_rank, megabits
        self.servers = [[rank] for rank in range(job.rank.count)]
        self.router = Router(job, self.servers)

    def seconds(self, size: int, choice: Choice) -> float:
        self.router.switch({(key := Key.of(ALL_REDUCE, size)): choice})
        self.router.all_reduce(vector := torch.full([size // 4], float(self.job.rank.index)))
        seconds = self.router.take_timings()[key]
        if not (vector == sum(range(self.job.rank.count))).all():
            sys.exit(f"{choice} has given a wrong sum.")
        return seconds

    def in_turn(self, size: int, choices: Mapping[str, Choice]) -> dict[str, float]:
        rounds = [{own: self.seconds(size, own) for own in dict.fromkeys(choices.values())} for _ in range(ROUNDS)]
        return {name: median(each[choice] for each in rounds) for name, choice in choices.items()}

    def slow_down(self, factor: float) -> None:
        if self.job.rank.is_leader:
            self.hosts.limit(self.slow_rank, self.megabits / factor)
        self.job.sum(0)

    def optcc(self) -> dict[str, Any]:
        """The slow link and its slowdown are found as a training run finds them."""
        choices, rounds = {"back_end": DEFAULT, "ring": Choice("ring", (MIB, 2))}, []
        self.slow_down(2)
        found = SlowLinkDetector(self.job, self.servers, 1).probe(0)
        for _ in range(ROUNDS):
            rounds.append(times := {f"slow_{name}_s": self.seconds(OPTCC_BYTES, own) for name, own in choices.items()})
            self.router.slow_links = found
            times["slow_optcc_s"], self.router.slow_links = self.seconds(OPTCC_BYTES, DEFAULT), None
            self.slow_down(1)
            times |= {f"healthy_{name}_s": self.seconds(OPTCC_BYTES, own) for name, own in choices.items()}
            self.slow_down(2)
        self.slow_down(1)
        return {"found": found, **{name: median(each[name] for each in rounds) for name in rounds[0]}}

    def tuning(self) -> dict[str, Any]:
        found = {}
        for links, factor in {"one_slow_link": 2, "even_links": 1}.items():
            self.slow_down(factor)
            found[links] = self._tuned(self.folder / links)
        return found

    def _tuned(self, folder: Path) -> dict[str, Any]:
        self.router.switch({})
        tuner, steps = Tuner(self.job, self.router, folder, self.job.say), 0
        while steps < TUNING_STEPS and not (steps and self.job.share(tuner.is_settled)[0]):
            for size in TUNED_BYTES:
                self.router.all_reduce(torch.zeros(size // 4))
            tuner.after_step(self.router.take_timings())
            steps += 1
        table, sizes = dict(self.router.table), {}
        for size in TUNED_BYTES:
            space = space_of(key := Key.of(ALL_REDUCE, size), "gloo")
            every = [DEFAULT, *(Choice(name, own) for name, values in space.items() for own in product(*values))]
            swept = sorted(every, key=lambda choice: min(self.seconds(size, choice) for _ in range(2)))
            # The sweep's winners are timed afresh, in turn with the others, so that luck favours none.
            times = self.in_turn(size, {"tuned": table[key], "default": DEFAULT} | {str(own): own for own in swept[:4]})
            best = min(map(str, swept[:4]), key=times.get)
            sizes[size] = {"choices": len(every), "tuned": str(table[key]), "best": best, "best_s": times[best]}
            sizes[size] |= {f"{name}_s": times[name] for name in ("tuned", "default")}
        return {"steps": steps, "sizes": sizes}

    def calibration(self) -> dict[str, float]:
        folder = self.folder / f"calibration-{self.job.rank.index}"
        write_calibration(Timings.parse(measure_timings(self.job, CALIBRATION_MIB), "measured"), folder)
        network, system = (
            astra_files.read_network(folder / "network.json"),
            astra_files.read_system(folder / "system.txt"),
        )
        found = {}
        for name, mib in product(astra_files.IMPLEMENTATION_KEYS, PREDICTED_MIB):
            size, times = time_collective(self.job, name, mib * MIB // 4 // self.job.rank.count)
            (workload := folder / "workload.txt").write_text(f"MICRO\n1\nlayer -1 0 NONE 0 0 NONE 0 0 {name} {size} 0")
            predicted_us = simulate(network, system, astra_files.read_workload(workload))["total_us"]
            found[f"{name} of {mib} MiB"] = predicted_us / 1e6 / median(times)
        return found


if __name__ == "__main__":
    parts, scratch, names, switch, *shaping = json.loads(sys.argv[1])
    with joined_job(Rank.from_environment()) as own_job:
        ranks = Ranks(own_job, Path(scratch), VirtualHosts(names, [], switch, Path(), {}), *shaping)
        result = {part: getattr(ranks, part)() for part in parts}
        if own_job.rank.is_leader:
            write_json(Path(scratch) / "result.json", result)
