"""`shrink` on the networks of torchvision, timm and Hugging Face, with random weights.

In every layer, a random quarter of the inputs (for attention, of the heads) is set to zero, as is
an eighth of the weight rows. It needs torchvision, timm and transformers.
"""

import argparse
import warnings

import timm
import torch
import torchvision
import transformers
from tabulate import tabulate
from torch import nn

import l1sel
from l1sel.graph.graph import collect_tensors
from l1sel.models.costs import count_bytes, count_macs

NETWORKS = {
    "torchvision": "resnet18 resnet50 mobilenet_v2 mobilenet_v3_small efficientnet_b0 vit_b_32",
    "timm": "resnet18 resnet26d mobilenetv2_100 mobilenetv3_small_100 vit_tiny_patch16_224",
    "transformers": "bert distilbert",
}


def build_network(library: str, name: str) -> tuple[nn.Module, list[dict]]:
    """Return the network, an example input, and different inputs to compare outputs on."""
    if library == "transformers":
        config = transformers.AutoConfig.for_model(name)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        rows = [torch.randint(1000, shape) for shape in ((2, 8), (3, 13))]
        return model, [{"input_ids": x, "attention_mask": (x > 200).long()} for x in rows]
    model = timm.create_model(name) if library == "timm" else torchvision.models.get_model(name)
    return model, [{"x": torch.randn(2, 3, *[224 if "vit" in name else n] * 2)} for n in (64, 96)]


def zero_random_units(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.weight.uniform_(0.5, 1), layer.bias.normal_(0, 0.2)
        elif isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            output_count, input_count = layer.weight.shape[:2]
            group_size = 64 if input_count in (192, 768) else 1
            group_count = input_count // group_size
            unused = torch.randperm(group_count) < round(group_count / 4 - 0.01)
            layer.weight[:, unused.repeat_interleave(group_size) & (input_count > 3)] = 0
            layer.weight[torch.randperm(output_count) < output_count // 8] = 0


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    table = []
    for library, names in NETWORKS.items():
        for name in names.split():
            model, (example, test_inputs) = build_network(library, name)
            zero_random_units(model)
            model.train()(**test_inputs)  # calibrates BatchNorm, or the activations would vanish
            with warnings.catch_warnings(record=True, action="always") as caught:
                shrunk = l1sel.shrink(model.eval(), example)
            before, after = (collect_tensors(net(**test_inputs))[0] for net in (model, shrunk))
            table.append(
                {
                    "network": f"{library} {name}",
                    "MACs kept": count_macs(shrunk, example) / count_macs(model, example),
                    "bytes kept": count_bytes(shrunk) / count_bytes(model),
                    "relative change of outputs": float((after - before).norm() / before.norm()),
                    "warnings": " ".join(str(warning.message) for warning in caught),
                }
            )
    print(tabulate(table, "keys", "github", floatfmt=".2g"))


if __name__ == "__main__":
    main()
