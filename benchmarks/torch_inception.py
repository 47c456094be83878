"""The PyTorch baseline of inception_speed.py: bfloat16, channels-last, fused Adam.

It reads a step count from each line of stdin, and prints the duration of those steps in seconds.
"""

import json
import sys
import time

import torch
from torch import nn


def create_conv(in_channels, out_channels, kernel_size, stride=1):
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class InceptionModule(nn.Module):
    def __init__(self, in_channels, direct, reduce, single, reduce_double, double, pooled):
        super().__init__()
        self.out_channels = direct + single + double + pooled
        branches = [
            [create_conv(in_channels, direct, 1)],
            [create_conv(in_channels, reduce, 1), create_conv(reduce, single, 3)],
            [
                create_conv(in_channels, reduce_double, 1),
                create_conv(reduce_double, double, 3),
                create_conv(double, double, 3),
            ],
            [nn.MaxPool2d(3, 1, 1), create_conv(in_channels, pooled, 1)],
        ]
        self.branches = nn.ModuleList(nn.Sequential(*branch) for branch in branches)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], dim=1)


layers = [create_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), create_conv(64, 64, 1), create_conv(64, 192, 3)]
channels = 192
for modules in json.loads(sys.argv[1]):
    layers.append(nn.MaxPool2d(3, 2, 1))
    for filters in modules:
        layers.append(InceptionModule(channels, *filters))
        channels = layers[-1].out_channels
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.4), nn.Linear(channels, 13))
model.to(memory_format=torch.channels_last)
optimiser = torch.optim.Adam(model.parameters(), fused=True)
pixels, labels = torch.rand(64, 3, 128, 128).contiguous(memory_format=torch.channels_last), torch.arange(64) % 13

for line in sys.stdin:
    start_time = time.perf_counter()
    for _ in range(int(line)):
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(model(pixels), labels, label_smoothing=0.1)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    print(time.perf_counter() - start_time, flush=True)
