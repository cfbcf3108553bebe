"""Small trained heads of every task: which task each is scored under, and how well its drop follows the true loss."""
