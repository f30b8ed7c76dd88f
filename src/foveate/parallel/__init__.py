"""One video over several ranks: its tokens are divided, and attention exchanges heads."""
