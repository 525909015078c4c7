import pytest
import torch

from pangu_dialogue.train.backend import probes


@pytest.mark.parametrize("wait_s", [0, 0.012])
@pytest.mark.parametrize("peak", [1e9, 1e11])
def test_waiting_for_a_busy_core_does_not_pass_for_a_slow_device(monkeypatch, peak, wait_s):
    monkeypatch.setattr(probes, "matmul_flops_per_s", lambda side, *_: 1 / (1 / peak + wait_s / (2 * side**3)))
    assert probes.peak_flops_per_s(torch.device("cpu"), torch.float32) == pytest.approx(peak, rel=0.1)
