"""The built-in tasks. Each reference says what its function means. No search reads a baseline."""
