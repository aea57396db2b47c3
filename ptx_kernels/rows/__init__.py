"""Bias, ReLU and softmax, on their own."""

from .launchers import add_finish, add_softmax, plus_bias, relu, softmax

__all__ = ["add_finish", "add_softmax", "plus_bias", "relu", "softmax"]
