"""The shortcuts of the training loops give what the plain formulas give."""

import pytest
import torch

from companion.embeddings.method.closed_form import PrincipalComponents
from companion.embeddings.method.optimization import Correction


@pytest.fixture
def correction():
    torch.manual_seed(0)
    correction = Correction(torch.randn(30, 5), width=8, exempt=torch.arange(30) % 4 == 0)
    with torch.no_grad():
        correction.per_token.normal_()
        correction.shared.normal_()
    return correction


def assert_same_values_and_gradients(correction, shortcut, plain):
    weights, parameters = torch.randn_like(plain), [correction.per_token, correction.shared]
    torch.testing.assert_close(shortcut, plain)
    torch.testing.assert_close(
        torch.autograd.grad(shortcut, parameters, weights),
        torch.autograd.grad(plain, parameters, weights),
    )


@pytest.mark.parametrize("tokens", [[3, 0, 3, 29, 8], []])
def test_some_tokens_get_the_corrections_that_they_have_in_the_whole_table(correction, tokens):
    tokens = torch.tensor(tokens, dtype=torch.long)
    assert_same_values_and_gradients(correction, correction.of(tokens), correction()[tokens])


def test_scores_are_those_of_the_corrected_embeddings(correction):
    hidden, base = torch.randn(6, 8), torch.randn(30, 8)
    plain = hidden @ (base + correction()).T
    assert_same_values_and_gradients(correction, correction.scores(hidden, base), plain)


def test_the_whitened_basis_keeps_logits_when_one_direction_dominates_as_in_gpt2():
    torch.manual_seed(0)
    hidden, outputs = torch.randn(500, 128), torch.randn(20, 128)
    hidden[:, 0] += 100
    whitening, inverse = PrincipalComponents(hidden).whitening()
    logits = hidden @ whitening.T @ (outputs @ inverse).T
    torch.testing.assert_close(logits, hidden @ outputs.T, rtol=1e-4, atol=1e-3)
