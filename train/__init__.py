"""Training on DeepSpeed. `main.py` is the script that its launcher runs."""
