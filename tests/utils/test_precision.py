"""float32 arithmetic is exact inside l1sel, and torch's settings are as before afterwards."""

import pytest
import torch

from l1sel.utils.context import isolate_torch_state

backends = torch.backends
OPERATIONS = [
    *(backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn),
    *(backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn),
]

CONFIGURATIONS = {
    "default": lambda: None,
    "global": lambda: setattr(backends, "fp32_precision", "tf32"),
    "cudnn": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "one operation": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "exact convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "older interface": lambda: torch.set_float32_matmul_precision("medium"),
}


@pytest.fixture(autouse=True)
def restore_settings():
    state = backends._get_fp32_precision_state()
    yield
    backends._set_fp32_precision_state(state)


@pytest.mark.parametrize("configure", CONFIGURATIONS.values(), ids=CONFIGURATIONS)
def test_precision_is_full_inside_and_no_inherited_setting_is_pinned(configure):
    configure()
    expected = backends._get_fp32_precision_state()
    with isolate_torch_state():
        assert {operation.fp32_precision for operation in OPERATIONS} == {"ieee"}
        assert backends.cudnn.enabled
    assert backends._get_fp32_precision_state() == expected


def test_a_model_can_use_the_older_interface():
    with isolate_torch_state(), backends.cudnn.flags(enabled=False, allow_tf32=False):
        assert not backends.cudnn.allow_tf32
