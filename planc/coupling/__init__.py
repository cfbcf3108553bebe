"""Which channels live or die together: one solver, and one small rule for each operator."""
