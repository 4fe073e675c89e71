import pytest
import torch
from torch import nn

from l1sel.graph.replay import Replay
from l1sel.graph.trace import UntraceableError
from tests.helpers.networks import ResNet20
from tests.helpers.transformer_models import make_sentences, make_tiny_bert, real_devices

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@real_devices
def test_replay_reads_current_weights_and_keeps_only_live_values(device):
    model, x = ResNet20().eval().to(device), torch.randn(2, 3, 8, 8, device=device)
    replay = Replay(model, {0: x}, {})
    assert replay.run_to_parameter("layer1.1.conv2.weight") is not None
    assert len(replay.values) == 2  # the layer's input, and the residual stream
    model.layer1[1].conv2.weight = nn.Parameter(2 * model.layer1[1].conv2.weight)
    assert torch.equal(replay.run_to_end()[0], model(x))


def test_a_batch_that_takes_another_branch_is_recorded_again():
    class Branching(nn.Sequential):
        def forward(self, x):
            h = self[0](x)
            h[:, 0].zero_()
            return self[1](h.relu() if x.sum() > 0 else -h).view(len(x), -1)

    model, graphs = Branching(nn.Linear(3, 3), nn.Linear(3, 2)), {}
    for x in (torch.ones(2, 3), -torch.ones(2, 3)):
        replay = Replay(model, {0: x}, graphs)
        replay.run_to_parameter("0.weight")
        replay.run_step()
        assert replay.run_to_parameter("1.weight") is not None
        assert torch.equal(replay.run_to_end()[0], model(x))


def test_padded_and_unpadded_sentences_share_a_recording():
    (model, padded), graphs = make_tiny_bert(), {}
    full = make_sentences(seed=1) | {"attention_mask": torch.ones_like(padded["attention_mask"])}
    for inputs in (full, padded):
        assert torch.equal(Replay(model, inputs, graphs).run_to_end()[0], model(**inputs).logits)


def test_a_divergence_names_the_operation_and_both_values():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    model, graphs = Branching(3, 2), {}
    Replay(model, {0: torch.ones(2, 3)}, graphs)
    replay = Replay(model, {0: -torch.ones(2, 3)}, graphs)
    replay.run_step()
    replay.run_step()
    with pytest.raises(UntraceableError, match="at operation 2: expected True, got False"):
        replay.run_step()
