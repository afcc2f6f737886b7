"""Sampling on the host, over a vocabulary of five tokens."""

import numpy as np
import pytest

from preheat.chat import Sampling
from preheat.devices.base import NO_TOKEN
from preheat.errors import Unavailable
from preheat.frontend.sampling import Sampler

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


def sample(count, logits=LOGITS, defaults=None, prompt=(0,), **asked):
    """Samples so many tokens in a row, each from the same logits."""
    sampler = Sampler(Sampling(**{"seed": 1} | asked), defaults or Sampling(), prompt, 5)
    tokens = []
    for _ in range(count):
        tokens.append(sampler.choose(logits))
        sampler.accept(tokens[-1])
    return tokens


@pytest.mark.parametrize(
    ("asked", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": -1}, PROBABILITIES),
        ({"top_p": 0.75}, [0, 4, 0, 3, 1.5]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.3}, [0, 4, 0, 3, 1.5]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"logit_bias": {1: -100, 2: np.log(2)}}, [1, 0, 1, 3, 1.5]),
    ],
)
def test_tokens_come_with_the_right_probabilities(asked, weights):
    expected = np.array(weights) / sum(weights)
    seen = np.bincount(sample(4000, **asked), minlength=5) / 4000
    np.testing.assert_allclose(seen, expected, atol=0.025)
    assert not seen[expected == 0].any()


def test_a_seed_fixes_the_tokens():
    assert sample(50, seed=-7) == sample(50, seed=-7) != sample(50, seed=8)
    assert sample(50, seed=None) != sample(50, seed=None)


def test_the_models_defaults_hold_until_the_request_says_otherwise():
    assert set(sample(200, defaults=Sampling(top_k=2))) == {1, 3}
    assert len(set(sample(200, defaults=Sampling(top_k=2), top_k=0))) == 5


def test_presence_counts_a_token_once_and_frequency_every_time():
    logits = np.array([3, 1.9, 0, 0, 0], np.float32)
    assert sample(5, logits, temperature=0, presence_penalty=1.5) == [0, 1, 0, 0, 0]
    assert sample(5, logits, temperature=0, frequency_penalty=0.5) == [0, 0, 0, 1, 0]


def test_the_repetition_penalty_covers_the_prompt():
    assert sample(2, np.array([3, 2, 0, 0, 0], np.float32), temperature=0, repetition_penalty=2) == [1, 0]
    assert sample(1, np.array([-2, -3, -9, -9, -9], np.float32), temperature=0, repetition_penalty=2) == [1]


def test_padding_beyond_the_tokenizer_is_never_sampled():
    assert sample(1, np.append(LOGITS, np.float32(50)), temperature=0) == [1]


def test_logits_that_are_not_numbers_fail_the_request():
    logits = np.full(5, np.nan, np.float32)
    assert Sampler(Sampling(), Sampling(), (), 5).choose(logits) == NO_TOKEN
    with pytest.raises(Unavailable, match="not finite"):
        sample(1, logits)
