"""One video on several ranks: shards of its tokens, and the exchange of heads and keys."""
