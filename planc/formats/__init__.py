"""The documents that users write or keep. They are light to import."""
