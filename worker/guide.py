"""Which tokens a request may take next: its reasoning ends within a budget, and its answer follows a grammar."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dsv4.model.config import ModelConfig
from dsv4.worker.messages import Request, RequestError

if TYPE_CHECKING:  # llguidance is imported on first use, so that a worker can be checked without it
    from llguidance import LLExecutor, LLMatcher

    from dsv4.worker.grammars import Grammars

Masks = tuple[np.ndarray, np.ndarray]
"""Rows of a batch, and for each a bit for every token, in int32."""


class Guide:
    def __init__(self, request: Request, matcher: LLMatcher | None) -> None:
        self.matcher, self.end = matcher, request.reasoning_end  # `end` is None outside the reasoning
        self.left = request.reasoning_budget

    @property
    def enforcing(self) -> bool:
        return self.matcher is not None and self.end is None

    def accept(self, token: int) -> None:
        """Raises RequestError if the grammar has outgrown llguidance's limits."""
        if token == self.end:
            self.end = self.left = None
        elif self.left is not None:
            self.left -= 1
        elif self.matcher and self.enforcing and not self.matcher.consume_token(token):
            from dsv4.worker.grammars import explain

            raise RequestError(explain(self.matcher))


class Guides:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder, self._config = folder, config

    @cached_property
    def grammars(self) -> Grammars:
        from dsv4.worker.grammars import Grammars

        return Grammars(self._folder, self._config)

    @cached_property
    def _executor(self) -> LLExecutor:
        from llguidance import LLExecutor

        return LLExecutor()

    def make(self, request: Request) -> Guide | None:
        """Any thread may call this. It is slow for a new grammar."""
        if request.grammar:
            return Guide(request, self.grammars.matcher(request.grammar))
        return None if request.reasoning_budget is None else Guide(request, None)

    def masks(self, guides: Sequence[Guide | None]) -> Masks | None:
        active = {row: guide for row, guide in enumerate(guides) if guide and (guide.matcher or guide.left == 0)}
        if not active:
            return None
        matchers = [
            (guide.matcher, at) for at, guide in enumerate(active.values()) if guide.matcher and guide.enforcing
        ]
        words = self.grammars.words if matchers else -(-self._config.vocab_size // 32)
        masks = np.full((len(active), words), 0xFFFFFFFF, np.uint32)
        if matchers:
            self._executor.unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks[0].nbytes, len(masks))
        for mask, guide in zip(masks, active.values(), strict=True):
            if guide.end is not None and guide.left == 0:
                mask[:] = 0
                mask[guide.end // 32] = 1 << guide.end % 32
            elif guide.end is not None:  # an answer is still owed
                for token in self._config.eos_token_ids:
                    mask[token // 32] &= ~np.uint32(1 << token % 32)
        return np.array(list(active)), masks.view(np.int32)
