import pytest
import torch

from edgedet.errors import EdgedetError
from edgedet.models.devices import pick_device


@pytest.fixture
def chosen(monkeypatch):
    """PyTorch counts two GPUs. This checks only which of them is asked for."""
    devices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    monkeypatch.setattr("edgedet.models.devices.require_torch_kernels", lambda _: None)
    return devices


def test_a_gpu_is_chosen_by_its_number(chosen):
    assert [str(pick_device(name)) for name in ("cuda:1", "cuda")] == ["cuda:1", "cuda:0"]
    assert chosen == [1, 0]


@pytest.mark.parametrize(
    ("name", "local_processes", "cause"),
    [("cuda:2", 1, "PyTorch finds 2"), ("cuda:1", 2, "cannot share"), ("gpu", 1, "must be auto")],
)
def test_a_device_that_cannot_be_had_is_refused(name, local_processes, cause, chosen, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_processes))
    with pytest.raises(EdgedetError, match=cause):
        pick_device(name)
    assert not chosen
