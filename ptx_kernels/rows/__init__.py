"""Bias, ReLU and softmax, on their own."""
