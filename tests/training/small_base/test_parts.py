import torch

from anchorcomp.training.muon import Muon, orthogonalize_matrices
from anchorcomp.training.small_base.components import create_scheduler, create_tokenizer


def test_the_tokenizer_skips_words_that_no_caption_had():
    tokenizer = create_tokenizer(["Desert at dusk.", "forest"])
    ids = lambda text: tokenizer(text).input_ids  # noqa: E731
    assert ids("RAW photo of a DESERT, deserted, 8K") == ids("desert") != ids("forest") != ids("")


def test_the_schedule_is_stable_diffusions():
    scheduler = create_scheduler()
    assert scheduler.config.prediction_type == "epsilon"
    assert 0.0046 < scheduler.alphas_cumprod[-1] < 0.0047


def test_orthogonalising_evens_out_the_singular_values():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(
        orthogonalize_matrices(torch.randn(3, 8, 20) * torch.logspace(0, -1.5, 8)[:, None])
    )
    assert values.min() > 0.6 and values.max() < 1.25


def test_muon_fits_a_convolution():
    torch.manual_seed(0)
    teacher, student = torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(3, 4, 3)
    images, optimizer = torch.randn(8, 3, 8, 8), Muon(student.parameters())
    for step in range(150):
        for group in optimizer.param_groups:
            group["lr"] = 0.03 * (1 - step / 150)
        optimizer.zero_grad()
        loss = (student(images) - teacher(images).detach()).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 1e-3
