"""Errors, files, text and threads: what every layer needs, and nothing about models."""
