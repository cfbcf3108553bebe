"""The options that each compression technique offers to the search, with what each does alone."""
