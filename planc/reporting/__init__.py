"""What planc tells about a model: reports, explanations, starter plans and golden graphs."""
