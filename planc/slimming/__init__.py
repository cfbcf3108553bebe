"""`planc slim`: the whole method for a detector, from a user's boxes to the file to deploy."""
