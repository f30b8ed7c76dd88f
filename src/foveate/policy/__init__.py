"""What to compute and what to approximate. Pure functions of numbers, the same on every rank."""
