import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trajkern import Activations


def numbered(rows, names=False):
    """Every field of row i holds i."""
    column = np.arange(rows, dtype=np.float32)[:, None]
    labels = np.arange(rows).astype(str) if names else np.arange(rows)
    return Activations(column.repeat(3, 1), column.repeat(2, 1), [column, column.repeat(4, 1)], labels)


def row_numbers(acts):
    numbers = [int(label) for label in acts.labels]
    for field in (acts.features, acts.logits, *acts.states):
        assert field[:, -1].tolist() == numbers
    return numbers


def test_every_field_is_optional():
    assert len(Activations()) == 0
    acts = Activations(logits=np.zeros((4, 2)))
    assert (len(acts), acts.features, acts.states, acts.labels) == (4, None, None, None)


def test_arrays_of_any_layout_become_float_tensors():
    array = np.arange(6).reshape(3, 2)
    array.flags.writeable = False
    acts = Activations(features=array[::-1], logits=torch.ones(3, 2, requires_grad=True))
    torch.testing.assert_close(acts.features, torch.tensor([[4.0, 5], [2, 3], [0, 1]]))
    assert not acts.logits.requires_grad


@pytest.mark.parametrize("array", [np.float32([[1, 2]])[::-1], np.array([[1, 2]], dtype=">f4")])
def test_a_reversed_single_row_and_a_foreign_byte_order(array):
    assert Activations(features=array).features.tolist() == [[1, 2]]


@pytest.mark.parametrize("labels", [[3, 7, 42], np.uint8([3, 7, 42]), torch.tensor([3, 7, 42]), ["a", "b", "é"]])
def test_labels_keep_their_values(labels):
    assert Activations(labels=labels).labels.tolist() == np.asarray(labels).tolist()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"features": np.zeros(3)}, r"features must have shape \(N, width\)"),
        ({"features": np.zeros((3, 0))}, r"features must have shape \(N, width\)"),
        ({"features": [["a"]]}, "real numbers"),
        ({"logits": torch.zeros(3, 2, dtype=torch.cfloat)}, "real numbers"),
        ({"states": torch.zeros(3, 2, 4)}, r"states.unbind\(1\)"),
        ({"states": [np.zeros((3, 2)), np.zeros((3, 2, 2))]}, r"states\[1\] must have shape"),
        ({"labels": np.uint64([2**63])}, "does not fit in int64"),
        ({"labels": np.eye(3)}, "one label per row"),
        ({"features": np.zeros((3, 2)), "labels": [1, 2]}, "features has 3, labels has 2"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Activations(**fields)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.slices(9) | st.integers(-9, 8) | st.lists(st.integers(-9, 8)) | st.lists(st.booleans(), min_size=9, max_size=9),
    st.booleans(),
)
def test_indexing_selects_the_rows_that_numpy_does(index, names):
    assert row_numbers(numbered(9, names)[index]) == np.atleast_1d(np.arange(9)[index]).tolist()


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.integers(0, 12)).map(sorted), st.booleans())
def test_concatenating_undoes_any_split(cuts, names):
    acts = numbered(12, names)
    parts = (acts[start:stop] for start, stop in zip([0, *cuts], [*cuts, 12], strict=True))
    assert row_numbers(Activations.concatenate(parts)) == list(range(12))


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError):
        numbered(3)[torch.tensor([3])]


@pytest.mark.parametrize("other", [Activations(features=np.zeros((1, 3))), numbered(1, names=True)])
def test_unlike_parts_are_not_concatenated(other):
    with pytest.raises(ValueError, match="same fields"):
        Activations.concatenate([numbered(2), other])


def test_ids_follow_their_rows():
    acts = numbered(6, names=True).replace(ids=np.arange(6, dtype=np.uint8))
    moved = Activations.concatenate([acts[4:], acts[:0], acts[[2, 0]]]).to("cpu")
    assert moved.ids.dtype == torch.int64
    assert moved.ids.tolist() == row_numbers(moved) == [4, 5, 2, 0]
    with pytest.raises(ValueError, match="same fields"):
        Activations.concatenate([acts, acts.replace(ids=None)])


@pytest.mark.parametrize("ids", [[0.5, 1], [[0], [1]], [True, False], [0, 1, 2]])
def test_ids_are_one_integer_for_each_row(ids):
    with pytest.raises(ValueError, match="ids"):
        numbered(2).replace(ids=ids)


def test_activations_that_were_pickled_without_ids_still_work():
    old = numbered(3)
    del old.ids
    assert row_numbers(Activations.concatenate([numbered(1), old, old[1:]])) == [0, 0, 1, 2, 1, 2]


def test_attributes_that_a_user_adds_or_replaces_do_not_disturb_the_rows():
    paths = torch.arange(30.0).view(5, 3, 2)
    acts = Activations(states=[paths[:, 0]])
    acts.states, acts.files = paths.unbind(1), ["a.png"]
    assert torch.equal(torch.stack(acts[:2].to("cpu").states, 1), paths[:2])
    assert torch.equal(torch.stack(Activations.concatenate([acts, acts]).states, 1), paths.repeat(2, 1, 1))
    assert len(acts.replace(labels=range(5)).states) == 3
