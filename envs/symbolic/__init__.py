"""Runs PTX on symbols. Proofs, lifting and a function's reads and writes all start from this."""
