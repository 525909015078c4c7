import json
import os
import select
import threading

import pytest

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.watchdogs.hang.deadlines import STEP, VALIDATION
from pangu_dialogue.train.watchdogs.hang.heartbeat import Heartbeat


def pipe():
    return (os.fdopen(end, mode, buffering=0) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True))


@pytest.mark.parametrize(("phase", "is_reported"), [(VALIDATION, True), (STEP, False)])
def test_moving_progress_bar_counts_as_progress_except_in_a_step(monkeypatch, phase, is_reported):
    monkeypatch.setattr(internals, "collective_sequence", lambda: 0)
    (from_rank, to_monitor), (from_monitor, to_rank) = pipe(), pipe()
    with from_rank, to_monitor, from_monitor, to_rank, ProgressBar("Working", None, "items", visible=False) as bar:
        heartbeat = Heartbeat(to_monitor)
        heartbeat.enter(phase, 1)
        assert json.loads(from_rank.readline())["phase"] == phase
        (thread := threading.Thread(target=heartbeat.serve, args=[from_monitor], daemon=True)).start()
        assert not select.select([from_rank], [], [], 0.3)[0]
        for _ in range(100 if is_reported else 5):
            bar.advance()
            if has_message := bool(select.select([from_rank], [], [], 0.1)[0]):
                assert json.loads(from_rank.readline()) == {"progress": True}
                break
        to_rank.close()
        thread.join(10)
    assert has_message == is_reported and not thread.is_alive()
