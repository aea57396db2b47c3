"""The searches that the default agent is compared with."""
