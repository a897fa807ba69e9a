"""The bank as an index: each row's neighbours."""

import pytest
import torch
from oracles import draw, squared_distances

from trajkern.ops import KnnBank


def test_a_row_is_not_its_own_neighbour_but_its_duplicates_are(device):
    rows = draw(14, 5)
    rows[2:12:2] = rows[0]
    expected = squared_distances(rows, rows).fill_diagonal_(torch.inf).sort(stable=True)
    distances, indices = KnnBank(rows.to(device)).neighbours(3)
    assert torch.equal(indices.cpu(), expected.indices[:, :3])
    torch.testing.assert_close(distances.cpu().double(), expected.values[:, :3], rtol=2e-5, atol=0)
    with pytest.raises(ValueError, match="k = 14 must be between 1 and the number of other rows, 13"):
        KnnBank(rows).neighbours(14)
