"""What the agents share: settings, the search's state, the run's folder, and PyTorch glue."""
