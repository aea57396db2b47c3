"""The functions, networks and kernels that suites and tests run."""
