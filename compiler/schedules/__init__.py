"""How a kernel shares its work among threads, and the builder that writes it."""
