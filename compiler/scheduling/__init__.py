"""Stage 3: how each region shares its work among threads, and the agents that choose."""
