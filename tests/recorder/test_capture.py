"""One forward pass as a run."""

import gc
from pathlib import Path

import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import tensorlib
from tests.support.training import mlp


def test_multi_head_attention_matches_torch_s_own_weights():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(3, 5, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    run = tensorlib.capture(model, (x, mask))
    with torch.no_grad():
        expected = model.self_attn(x, x, x, attn_mask=mask, average_attn_weights=False)
        assert_allclose(run.read("attention/self_attn"), expected[1], atol=1e-6)
        assert_allclose(run.read("activations/self_attn"), expected[0], atol=1e-6)


def test_quantised_modules_and_blocks_give_their_outputs():
    model = nn.Sequential(torch.ao.quantization.quantize_dynamic(mlp()), nn.ReLU())
    x = torch.randn(6, 4)
    run = tensorlib.capture(model, x)
    assert_array_equal(run.read("activations/0.0"), model[0][0](x))
    assert_array_equal(run.read("activations/0"), model[0](x))


def test_the_model_is_left_as_it_was_and_a_path_gains_steps(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    x, state = torch.randn(6, 4) + 5, torch.get_rng_state()
    for _ in range(2):
        run = tensorlib.capture(model, x, path=tmp_path)
    assert (run.steps(), model[0].running_mean.tolist(), model.training) == ([0, 1], [0] * 4, True)
    assert torch.equal(state, torch.get_rng_state())


def test_without_a_path_nothing_is_left_behind():
    run = tensorlib.capture(mlp(), torch.ones(1, 4))
    folder = Path(run.location)
    assert folder.exists()
    del run
    gc.collect()
    assert not folder.exists()
