"""The reward for a language model's kernel: its check, its speed, and the pool that gives both."""
