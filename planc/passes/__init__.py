"""The transforms. `pipeline` lists them in order, and `context` has what each of them takes and returns."""
