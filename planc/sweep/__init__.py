"""The policy study: prune a model in many ways, and compare. `run.run_sweep` shows the whole on one screen."""
