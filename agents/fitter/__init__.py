"""Evolves float formulas, and fits their constants by least squares."""

from .fitter import Fitter, suits

__all__ = ["Fitter", "suits"]
