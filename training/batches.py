"""The demo's tokenizer, and conversations as tensors."""

from itertools import islice
from random import Random
from typing import NamedTuple

import torch
from conversations import ASSISTANT, BOS, DSML, END_THINK, EOS, THINK, USER, conversation
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

CHAT_TOKENS = [USER, ASSISTANT, THINK, END_THINK, DSML, "<｜latest_reminder｜>"]
LONGEST_GAP = 30_000


class Batch(NamedTuple):
    """Each is [conversations, tokens]."""

    ids: Tensor
    positions: Tensor
    learnt: Tensor  # the token is part of a reply


def train_tokenizer(rng: Random, size: int) -> Tokenizer:
    """Byte-level, like V4's, with a token for each digit."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    texts = [piece.text for _ in range(2000) for piece in islice(conversation(rng, 20, recall=False), 12)]
    for token in (BOS, EOS, *CHAT_TOKENS):
        texts = [part for text in texts for part in text.split(token)]
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(CHAT_TOKENS),
        special_tokens=[BOS, EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(CHAT_TOKENS)
    return tokenizer


def draw_batch(rng: Random, tokenizer: Tokenizer, count: int, length: int, recall_share: float) -> Batch:
    """Positions jump between turns, which puts a code out of the windows' reach at no cost in tokens."""
    rows = []
    for _ in range(count):
        row: list[tuple[int, int, bool]] = []
        skipped, words = 0, max(length // rng.choice([4, 12, 30]) - 10, 2)
        for piece in conversation(rng, words, rng.random() < recall_share):
            ids = tokenizer.encode(piece.text).ids
            if piece.kind == "tools" and length < 512:
                ids = ids[-rng.randint(4, length // 3) :]
            if piece.text.startswith(USER) and len(row) > 1 and rng.random() < (0.6 if length <= 128 else 0.15):
                skipped += int(128 * (LONGEST_GAP / 128) ** rng.random() ** 2)
            row += [(token, skipped + len(row) + at, piece.kind == "reply") for at, token in enumerate(ids)]
            if len(row) >= length:
                break
        rows.append(row[:length])
    tokens, positions, learnt = torch.tensor(rows).unbind(2)
    return Batch(tokens, positions, learnt.bool())
