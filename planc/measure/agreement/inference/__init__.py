"""Choosing the task metrics for a model's outputs, from the plan and from evidence in the model."""
