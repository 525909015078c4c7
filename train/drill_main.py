"""The script that `cluster drill` runs in place of main.py: the same training, with faults injected into one rank."""

import json
import sys

from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.launcher.retest import measure
from pangu_dialogue.train.main import main as train
from pangu_dialogue.train.watchdogs.tools.injection import (
    PLAN_OPTION,
    RETEST_OPTION,
    FaultInjector,
    FaultPlan,
    degrade_device,
)


def main() -> None:
    option = next(argument for argument in sys.argv if argument.startswith(PLAN_OPTION))
    plan = FaultPlan.from_option(option)
    if RETEST_OPTION in sys.argv:  # A lasting fault must also show when the supervisor tests the device alone.
        for fault in plan.steps:
            degrade_device(fault)
        print(json.dumps(measure(json.loads(sys.argv[-1]))))
        return

    def inject(rank: Rank) -> None:
        if rank.index == plan.rank:
            FaultInjector(plan)

    train([argument for argument in sys.argv[1:] if argument != option], inject)


if __name__ == "__main__":
    main()
