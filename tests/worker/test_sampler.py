import numpy as np
import pytest
import torch

from dsv4.worker.engine import pick_device
from dsv4.worker.messages import Request
from dsv4.worker.sampler import Sampler
from dsv4.worker.settings import EngineSettings

DEVICE = pick_device(EngineSettings())
PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])
DRAWS = 20_000


def sample(requests, slots, positions):
    sampler = Sampler(len(requests), 5, DEVICE)
    for slot, options in enumerate(requests):
        sampler.assign(slot, Request("", [0], **{"temperature": 1.0} | options))
    logits = (PROBABILITIES.log() + 3).repeat(len(slots), 1).to(DEVICE)
    tokens, scores = sampler.sample(logits, np.array(slots), np.array(positions))
    return tokens.cpu(), scores


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 2**62}, PROBABILITIES),
        ({"min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0]),
        ({"min_p": 1.0}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0, 0]),
        ({"logit_bias": [(1, -np.inf), (2, np.log(4))]}, [0.1, 0, 0.2, 0.3, 0.15]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(options, weights):
    tokens, _ = sample([options], [0] * DRAWS, range(DRAWS))
    want = torch.as_tensor(weights) / sum(weights)
    spread = (want * (1 - want) / DRAWS).sqrt()
    assert ((tokens.bincount(minlength=5) / DRAWS - want).abs() <= 4 * spread).all()


def test_noise_depends_on_seed_and_position_alone():
    alone, _ = sample([{"seed": 7}], [0] * 500, range(500))
    mixed, _ = sample([{"seed": 8, "top_p": 0.5}, {"seed": 7}], [0, 1] * 500, np.arange(500)[::-1].repeat(2))
    assert mixed[1::2].flip(0).equal(alone)
    other, _ = sample([{"seed": 8}], [0] * 500, range(500))
    assert abs((other == alone).float().mean() - PROBABILITIES.square().sum()) < 0.08


def test_logprobs_are_the_models_own():
    _, scores = sample([{"temperature": 0.1, "logprobs": 2, "logit_bias": [(2, 100)]}], [0], [0])
    ((value, top_tokens, top_values),) = scores.read()
    assert (np.exp(value), top_tokens) == (pytest.approx(0.05), [1, 3])
    assert np.exp(top_values) == pytest.approx([0.4, 0.3])
