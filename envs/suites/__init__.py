"""The built-in tasks. Each reference says what its function means, and holds no solution."""
