"""Distillation inside the search: a chain of stages, each of which cuts the last trained model and trains it again.

`policies` decides whether to cut or to train, `proposals` what to cut, and `evaluation` turns a stage into candidates.
`chain` is the loop, and `objectives` adds its candidates to the results of the search without training.
"""
