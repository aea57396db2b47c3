"""Stage 5: the plan as data, with its launches and its memory, and the runner of that data."""
