"""Stage 2: cuts a graph into regions, each of which becomes one kernel."""
