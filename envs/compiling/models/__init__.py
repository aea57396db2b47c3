"""`CompileModel-v0`, whose episodes compile whole models."""
