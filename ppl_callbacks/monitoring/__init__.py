"""The control layer: when to evaluate, what an evaluation means for the run, and which weights to keep."""
