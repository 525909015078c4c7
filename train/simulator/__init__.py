"""Predict a cluster's performance. docs/simulator.md describes the commands.

cluster simulate   astra_files.py reads the input, training_pass.py runs it on fabric.py, costs.py has the formulas
cluster calibrate  measuring.py times real ranks, and calibration.py writes the simulator's files from that
cluster plan       planner.py simulates a training recipe at several cluster sizes
"""
