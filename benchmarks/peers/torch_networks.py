"""ResNet-18 and VGG16 in plain PyTorch, as peers. Their keys are torchvision's."""

import copy
import itertools

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        out += self.downsample(x)
        return out.relu_()


class TorchResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(max(64, width // 2), width), _Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


def _drawn(model: nn.Module) -> nn.Module:
    """Random weights under which the activations neither fade nor grow."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            nn.init.kaiming_uniform_(tensor, nonlinearity="relu", generator=generator)
        elif tensor.ndim:
            positive = name.endswith(("weight", "running_var"))
            tensor.uniform_(*(0.5, 1) if positive else (-0.2, 0.2), generator=generator)
    return model.eval()


def resnet18() -> nn.Module:
    return _drawn(TorchResNet18())


def vgg16(narrowed: int = 1) -> nn.Module:
    """With random weights, and every width divided by `narrowed`."""
    features, inputs, hidden = [], 3, 4096 // narrowed
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            features += [nn.Conv2d(inputs, width // narrowed, 3, padding=1), nn.ReLU(inplace=True)]
            inputs = width // narrowed
        features.append(nn.MaxPool2d(2))
    head = [nn.Linear(49 * inputs, hidden), nn.ReLU(inplace=True), nn.Dropout()]
    head += [
        nn.Linear(hidden, hidden),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(hidden, 1000),
    ]
    model = nn.Sequential()
    model.features, model.avgpool = nn.Sequential(*features), nn.AdaptiveAvgPool2d(7)
    model.rows, model.classifier = nn.Flatten(), nn.Sequential(*head)
    return _drawn(model)


def folded(model: nn.Module) -> nn.Module:
    """A copy with each batch norm folded into the convolution before it."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return model
