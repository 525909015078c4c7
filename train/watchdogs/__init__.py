"""Detect faults during training, and identify the rank that caused them. docs/watchdogs.md describes the behaviour.

hang/           hangs and crashes, detected by a monitor process next to each rank
straggler/      slow ranks and slow links, detected from step timings
corruption/     silent data corruption, detected by checksums and by replaying steps
step_checks.py  the trainer's interface to the straggler and corruption watchdogs
tools/          the commands `cluster check`, `cluster diagnose` and `cluster drill`

The watchdogs only report a fault and end the job. train/launcher/supervisor.py restarts it.
"""
