"""Runs an exported model. Nothing here imports PyTorch."""

from .model import LoadedModel, load
