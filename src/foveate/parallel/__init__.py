"""One video over several ranks, which exchange heads, keys or both around attention."""
