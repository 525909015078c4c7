"""Ranks that stay up and train one config after another, since starting them takes far longer than a test's run."""

import json
import sys
import time
from itertools import count
from pathlib import Path

from pytest import MonkeyPatch

from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.folders import write_json
from pangu_dialogue.train.backend.process_group import joined_job
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.recipes import load_run_config
from pangu_dialogue.train.stages import train_stages
from pangu_dialogue.train.watchdogs.hang.heartbeat import Halt

if __name__ == "__main__":
    folder = Path(sys.argv[-1])
    with joined_job(Rank.from_environment()) as job:
        for number in count():
            while not (request := folder / f"request-{number}.json").exists():
                time.sleep(0.02)
            error, status = None, 0
            try:
                recipe, overrides, overwrite, environment, setup = json.loads(request.read_text())
                with MonkeyPatch.context() as patch:
                    patch.setattr(job, "_signal", 0)  # A request to stop must not reach the next run.
                    for name, value in environment.items():
                        patch.setenv(name, value)
                    exec(setup, {"job": job, "patch": patch})
                    train_stages(load_run_config(recipe, overrides), job, overwrite=overwrite)
            except PanguDialogueError as refusal:
                error = str(refusal)
            except Halt as halt:
                status = halt.code
            job.sum(0)
            if job.rank.is_leader:
                write_json(folder / f"reply-{number}.json", [error, status])
