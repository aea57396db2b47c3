"""What a task is, and how one is found: by name, in a Python file, or in CUDA or PTX source."""
