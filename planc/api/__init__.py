"""One file for each command. `planc` exports their functions."""
