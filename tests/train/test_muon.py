import pytest
import torch

from edgedet.train.muon import Muon, is_matrix, orthogonalised


@pytest.mark.parametrize("shape", [(16, 72), (96, 24), (32, 64)])
def test_the_directions_stay_and_their_sizes_become_alike(shape):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    result = orthogonalised(left * torch.logspace(1, -1, min(shape)) @ right)
    sizes = left.T @ result @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-4, rtol=0)
    assert sizes.diag().min() > 0.65 and sizes.diag().max() < 1.21
    assert not orthogonalised(torch.zeros(shape)).any()


def test_only_weights_that_mix_many_channels_are_matrices():
    shapes = [(64, 32, 3, 3), (256, 64), (64, 1, 5, 5), (16, 3, 3, 3), (4, 64, 3, 3), (64,)]
    assert [is_matrix(torch.empty(shape)) for shape in shapes] == [True] * 2 + [False] * 4


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch's own Muon")
def test_a_convolution_moves_as_pytorch_moves_its_matrix_and_a_bias_as_in_adamw():
    torch.manual_seed(0)
    conv, bias = torch.randn(16, 8, 3, 3).to(memory_format=torch.channels_last), torch.randn(16)
    start, matrix, same_bias = conv.flatten(1), conv.flatten(1).clone(), bias.clone()
    rates = {"lr": 0.1, "weight_decay": 0.05}
    optimizers = [
        Muon([conv, bias], matrices=[conv], dtype=torch.float32, **rates),
        torch.optim.Muon([matrix], adjust_lr_fn="match_rms_adamw", **rates),
        torch.optim.AdamW([same_bias], **rates),
    ]
    for _ in range(4):
        conv.grad, bias.grad = torch.randn_like(conv), torch.randn_like(bias)
        matrix.grad, same_bias.grad = conv.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(bias, same_bias)
    # PyTorch's rounds to BF16.
    assert (conv.flatten(1) - matrix).norm() < 0.03 * (matrix - start).norm()


def test_the_loss_scaler_skips_a_step_that_overflowed():
    weight = torch.ones(16, 16, requires_grad=True)
    optimizer = Muon([weight], matrices=[weight], dtype=torch.float32, lr=0.1, fused=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale((weight * torch.inf).sum()).backward()
    scaler.step(optimizer)
    assert (weight == 1).all()
