"""Ranks that stay up and train one config after another, since starting them takes far longer than a test's run."""

import json
import os
import sys
import time
from itertools import count
from pathlib import Path
from unittest.mock import patch

from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.folders import write_json
from pangu_dialogue.train.backend.process_group import joined_job
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.recipes import load_run_config
from pangu_dialogue.train.stages import train_stages

if __name__ == "__main__":
    folder = Path(sys.argv[-1])
    with joined_job(Rank.from_environment()) as job:
        for number in count():
            while not (request := folder / f"request-{number}.json").exists():
                time.sleep(0.02)
            error = None
            try:
                recipe, overrides, overwrite, environment = json.loads(request.read_text())
                with patch.dict(os.environ, environment):
                    train_stages(load_run_config(recipe, overrides), job, overwrite=overwrite)
            except PanguDialogueError as refusal:
                error = str(refusal)
            job.sum(0)
            if job.rank.is_leader:
                write_json(folder / f"reply-{number}.json", error)
