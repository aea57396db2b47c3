"""The CPU device: compiles PTX with LLVM, and runs each warp as vectors of 32 lanes."""
