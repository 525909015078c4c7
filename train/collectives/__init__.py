"""Custom all-reduces, and the choice among them during training. docs/collectives.md describes the behaviour.

schedule.py, algorithms.py, optcc.py  all-reduce algorithms, as tables of point-to-point transfers
executor.py, timing.py                run such a schedule on real ranks, or estimate its time
router.py                             send each of DeepSpeed's collectives to the chosen implementation
slow_links.py                         detect a slow link, which turns OptCC on
choices.py, search.py, tuner.py       online tuning
controller.py                         the trainer's interface to all of these
"""
