"""A network with a generated graph, for property tests of `prune_unused` and `shrink`."""

import torch
from torch import nn
from torch.nn import functional as F


class GeneratedNet(nn.Module):
    """A graph of feature maps, with one step for each (kind, skip source index) in `plan`.

    When `linear` is set, every step is increasing in every input.
    """

    KINDS = "conv grouped depthwise transposed again norm act pool add cat gate tokens".split()  # noqa: SIM905

    def __init__(self, plan, ending):
        super().__init__()
        self.plan, self.ending, self.linear = plan, ending, False
        self.stem = nn.Conv2d(2, 4, 1)
        self.shared = nn.Conv2d(4, 4, 1) if "again" in dict(plan) else None
        self.layers = nn.ModuleList(self.build_layer(kind) for kind, _ in plan)
        self.last = nn.Linear(4 if ending == "mean" else 16, 5)
        self.head = nn.Linear(5, 2)

    @staticmethod
    def build_layer(kind):
        return {
            "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
            "grouped": lambda: nn.Conv2d(4, 4, 1, groups=2),
            "depthwise": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4),
            "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2),
            "norm": lambda: nn.BatchNorm2d(4),
            "cat": lambda: nn.Conv2d(8, 4, 1),
            "gate": lambda: nn.Linear(4, 4),
            "tokens": lambda: nn.Linear(4, 4),
        }.get(kind, nn.Identity)()

    def forward(self, x):
        maps = [self.stem(x)]
        for (kind, skip_index), layer in zip(self.plan, self.layers, strict=True):
            x, skip = maps[-1], maps[skip_index % len(maps)]
            if kind == "again":
                x = self.shared(x)
            elif kind == "act":
                x = x if self.linear else F.gelu(x).relu_()
            elif kind == "pool":
                x = (F.avg_pool2d if self.linear else F.max_pool2d)(x, 3, 1, 1)
            elif kind == "add":
                x = x.clone()
                x += skip
            elif kind == "cat":
                x = layer(torch.cat([skip, x], 1))
            elif kind == "gate":
                gate = layer(skip.mean((2, 3)))
                x = x * (gate if self.linear else gate.sigmoid())[:, :, None, None]
            elif kind == "tokens":
                x = layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            else:
                x = layer(x)
            maps.append(x)
        x = maps[-1]
        if self.ending == "mean":
            return self.head(self.last(x.flatten(2).transpose(1, 2).mean(1)))
        x = F.adaptive_avg_pool2d(x, 2)
        x = x.permute(0, 2, 3, 1) if self.ending == "channels last" else x
        return self.head(self.last(x.reshape(x.size(0), -1)))


class LambdaModule(nn.Module):
    """Registers `layers` as submodules, and computes `body(self, x)`."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.body(self, x)
