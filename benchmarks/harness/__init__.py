"""What the suites share: checks, races, worker processes, saved progress and results."""
