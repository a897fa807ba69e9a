"""Subspace iteration finds the leading singular vectors."""

import torch

from trajkern.core.linalg import leading_subspace


def test_the_basis_spans_the_leading_singular_vectors():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(200, 8, generator=generator, dtype=torch.float64) * torch.tensor([1, 30, 1, 1, 20, 1, 1, 1])
    basis, leading = leading_subspace(rows, 2, 4, generator), torch.linalg.svd(rows).Vh[:2]
    torch.testing.assert_close(basis @ basis.T, leading.T @ leading)
