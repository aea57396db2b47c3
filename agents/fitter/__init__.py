"""Evolves float formulas, and fits their constants by least squares."""
