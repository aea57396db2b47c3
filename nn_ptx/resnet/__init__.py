"""ResNet-18 for inference, with its weights, its preprocessing and ImageNet's class names."""

from .network import PRECISIONS, Pass, ResNet18, Step, read_weights
from .photos import class_names, read_photo
from .weights import pretrained_path

__all__ = [
    "PRECISIONS",
    "Pass",
    "ResNet18",
    "Step",
    "class_names",
    "pretrained_path",
    "read_photo",
    "read_weights",
]
