"""The tensors that pass between a model family and its callers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class PromptEmbeddings:
    """A batch of encoded prompts."""

    tokens: Tensor  # [B, T, D], zero-padded at the end
    pooled: Tensor  # [B, P]; P is 0 if the family has no pooled embedding
    lengths: tuple[int, ...]  # the tokens of each prompt before the padding

    @classmethod
    def from_tokens(cls, tokens: Sequence[Tensor] | Tensor, pooled: Tensor | None = None) -> Self:
        """Build a batch from one [T, D] tensor for each prompt. T may differ between prompts."""
        padded = pad_sequence(list(tokens), batch_first=True)
        pooled = padded.new_empty(len(padded), 0) if pooled is None else pooled
        return cls(padded, pooled, tuple(map(len, tokens)))

    @classmethod
    def concatenate(cls, batches: Sequence["PromptEmbeddings"]) -> Self:
        tokens = [prompt for batch in batches for prompt in batch.list_tokens()]
        return cls.from_tokens(tokens, torch.cat([batch.pooled for batch in batches]))

    def select(self, indices: Sequence[int]) -> Self:
        """Return the prompts at `indices`, which may repeat."""
        tokens = self.list_tokens()
        return self.from_tokens([tokens[index] for index in indices], self.pooled[list(indices)])

    def list_tokens(self) -> list[Tensor]:
        """Return each prompt's tokens without the padding."""
        return [tokens[:length] for tokens, length in zip(self.tokens, self.lengths, strict=True)]

    def compute_mean_tokens(self) -> Tensor:
        """Return each prompt's mean token: float32 [B, D]."""
        return torch.stack([tokens.float().mean(0) for tokens in self.list_tokens()])

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        tokens, pooled = (part.to(device, non_blocking=non_blocking) for part in (self.tokens, self.pooled))
        return replace(self, tokens=tokens, pooled=pooled)


class DenoiserCall(NamedTuple):
    """The arguments that a diffusers pipeline passed to its denoiser, in this package's layout."""

    latents: Tensor  # [B, C, h, w]
    timestep: Tensor  # a scalar, on the scale of the family's NoiseSchedule
    reference_token_count: int = 0  # tokens of reference images, which follow those of `latents`
    leading_token_count: int = 0  # tokens of reference images, which precede them
