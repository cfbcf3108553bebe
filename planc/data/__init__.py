"""Samples for a model. `dataset.open_dataset` reads what the `data` field of a plan states."""
