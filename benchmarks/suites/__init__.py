"""One file for each suite. One that runs in worker processes has their steps beside it."""
