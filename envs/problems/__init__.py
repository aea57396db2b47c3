"""KernelBench's problems as tasks, and the sizes at which a task is checked."""
