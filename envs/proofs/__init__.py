"""Proves integer programs right with z3, or finds an input on which they are not."""
