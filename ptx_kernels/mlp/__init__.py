"""Kernels that train and run a multilayer perceptron with ReLU and biases."""
