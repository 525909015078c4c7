"""Detect a job that has stopped making progress, and identify the rank that caused it.

What happens when a rank hangs:

1. heartbeat.py     Each rank starts a monitor process, and sends it a message whenever it begins a step, a validation
                    or a save. When one rank hangs, the others block in their next collective, and the messages stop.
2. deadlines.py     Each monitor knows how long the current phase may go without progress.
3. rank_monitor.py  The first monitor to reach its deadline sets a flag in the run folder. Every monitor then writes
                    a snapshot of its rank there: the collective that it waits in, and its stack (process_state.py).
4. verdict.py       `find_culprit` compares the snapshots, and returns the rank at fault and the cause.
5. rank_monitor.py  One monitor writes a `hang` event to events.jsonl. Each monitor then kills its own rank.
6. train/launcher/supervisor.py sees the event, tests the culprit's device, and resumes from the last checkpoint.
"""
