"""A bank may put off its packing, but a scorer's must not, or some later call would pause for it."""

import pytest
import torch

import trajkern
from trajkern.ops.knn import cpu


@pytest.mark.parametrize("name", ["default", "knn"])
def test_a_fitted_loaded_or_updated_scorer_has_packed_its_bank(name, tmp_path, monkeypatch):
    rows = torch.randn(1600, 128, generator=torch.Generator().manual_seed(0))
    fitted = trajkern.Scorer(None, name).fit(rows[:1200], rows[1200:1400])
    fitted.save(tmp_path / "scorer")
    loaded, updated = (trajkern.Scorer.load(tmp_path / "scorer") for _ in range(2))
    updated.partial_fit(rows[1400:1500], rows[1500:])
    # Every search of a bank that lacks its full index comes here.
    monkeypatch.setattr(cpu.CpuKnn, "_prepare_for", lambda *_: pytest.fail("a call may have to pack"))
    for scorer in (fitted, loaded, updated):
        assert scorer(rows[:3]).score.isfinite().all()
