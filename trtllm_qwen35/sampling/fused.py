"""The sampler on its Triton kernels. Each row finds out on the GPU which work it needs."""

from torch import Tensor

from ..layers.fused import sampling as kernels
from .sampler import Sampler, Work


class FusedSampler(Sampler):
    def _choose(
        self, logits: Tensor, slots: Tensor, drafts: Tensor, masks: Tensor | None, work: Work
    ) -> Tensor:
        return kernels.choose(*kernels.adjust(logits, self.tables, slots, drafts, masks), self.tables, slots)

    def _accept(self, tokens: Tensor, slots: Tensor, drafts: Tensor, work: Work) -> Tensor:
        return kernels.accept(tokens, self.tables, slots, drafts)
