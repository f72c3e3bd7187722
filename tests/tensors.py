import torch


def create_generator(seed=4):
    return torch.Generator().manual_seed(seed)


def compute_relative_error(actual, expected):
    actual, expected = actual.detach().float().cpu(), expected.detach().float().cpu()
    return float((actual - expected).norm() / expected.norm())


def encode_compositions(condition, *compositions):
    return torch.utils.data.default_collate([condition.encode_composition(entry) for entry in compositions])
