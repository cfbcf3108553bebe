"""Running the model on samples, a layer at a time."""
