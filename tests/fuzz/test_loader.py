"""Saved files, mangled. With checksums nothing gets through; without them nothing may crash or hang."""

import json
import math
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from editing import rewrite
from hypothesis import given
from hypothesis import strategies as st
from tiny_net import TinyNet, batches, images

import trajkern
from trajkern import PathClassifier, Scorer
from trajkern.errors import FileFormatError
from trajkern.ops import KnnBank

pytestmark = pytest.mark.filterwarnings("ignore")

TESTS = Path(__file__).parents[1]
MODEL, PIXELS = TinyNet(), images(3, seed=1)[0]
FILES = {
    "scorer": TESTS / "scorer/fixtures/version{}-gated-shortfall.safetensors",
    "bank": TESTS / "saved/fixtures/bank{}.safetensors",
    "classifier": TESTS / "saved/fixtures/classifier{}.safetensors",
}
USES = {
    "scorer": (lambda path: Scorer.load(path, MODEL), lambda scorer: scorer(PIXELS).score),
    "bank": (KnnBank.load, lambda bank: bank.topk(PIXELS.flatten(1)[:, :20], 5)[0]),
    "classifier": (PathClassifier.load, lambda it: it.predict_proba(trajkern.extract(MODEL, [PIXELS]))),
}

NUMBERS = st.sampled_from([0, 1, -1, 2, 7, 2**31, 2**63, -(2**63), 10**30, 0.5, 1e38, math.nan, math.inf])
VALUES = NUMBERS | st.sampled_from([None, True, "", "knn", "fusion", "<U9", "O", [], [[]], [1, 2], {}, {"tensor": "x"}])
TENSOR_CHANGES = st.sampled_from(
    [
        *(lambda t: t[:0], lambda t: t[1:], lambda t: t[..., 1:], lambda t: torch.cat([t, t]), torch.flatten),
        *(lambda t: t[None], lambda t: t.flatten()[0], lambda t: t.transpose(0, -1), lambda t: t.flip(0)),
        *(torch.zeros_like, torch.neg, lambda t: t * 10**9, lambda t: t / 0, lambda t: t.view(torch.int32)),
        *(lambda t, dtype=dtype: t.to(dtype) for dtype in (torch.bool, torch.int8, torch.int64, torch.bfloat16)),
        *(torch.Tensor.double, torch.Tensor.cfloat),
    ]
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("mangled") / "file"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The fixtures, and scorers that fuse the detectors which those lack."""
    others = [name for name in trajkern.list_detectors() if name not in ("default", "trajectory", "xmds")]
    fused = [tmp_path_factory.mktemp("fused") / "file" for _ in range(4)]
    for number, file in enumerate(fused):
        Scorer(MODEL, "+".join(others[number::4])).fit(batches(120)).save(file)
    return [*((kind, str(name).format(2)) for kind, name in FILES.items()), *(("scorer", file) for file in fused)]


def use(kind, path):
    load, call = USES[kind]
    return call(load(path))


def survives(kind, path):
    load, call = USES[kind]
    try:
        loaded = load(path)
    except ValueError as error:  # a FileFormatError, or what does not match the model
        return bool(str(error))
    try:
        return len(call(loaded)) > 0
    except Exception as error:
        return not isinstance(error, MemoryError | SystemError) and "allocate" not in str(error)


def mangled(data, whole):
    """Half of the changes fall in the header."""
    header_end = 8 + int.from_bytes(whole[:8], "little")
    result, random = bytearray(whole), data.draw(st.randoms(use_true_random=True))
    for _ in range(data.draw(st.integers(1, 3))):
        at = random.randrange(random.choice([header_end, len(whole)]))
        new = random.choice([random.randbytes(random.randint(1, 4)), str(random.randrange(10)).encode()])
        result[at : at + random.choice([*9 * [len(new)], 0, 9, len(whole)])] = new
    return result


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("kind", FILES)
@given(data=st.data())
def test_changed_bytes_give_an_error_or_the_same_result(kind, path, data):
    original = Path(str(FILES[kind]).format(2))
    path.write_bytes(mangled(data, original.read_bytes()))
    with suppress(FileFormatError):
        assert torch.equal(use(kind, path), use(kind, original))


@pytest.mark.parametrize("kind", FILES)
@given(data=st.data())
def test_changed_bytes_in_a_file_without_checksums(kind, path, data):
    path.write_bytes(mangled(data, Path(str(FILES[kind]).format(1)).read_bytes()))
    assert survives(kind, path)


@pytest.mark.parametrize("numbers", [[0], [2], [3, 4, 5, 6]], ids=str)
@given(random=st.randoms(use_true_random=True), value=VALUES, action=st.sampled_from(["set", "copy", "drop"]))
def test_a_changed_description_with_new_checksums(originals, numbers, path, random, value, action):
    def change(header, _):
        spots = list(places(description := json.loads(header[kind])))
        (node, key), (other, other_key) = random.choices(spots, k=2)
        node[key] = json.loads(json.dumps(other[other_key])) if action == "copy" else value
        if action == "drop":
            del node[key]
        header[kind] = json.dumps(description)

    kind, original = originals[random.choice(numbers)]
    rewrite(shutil.copyfile(original, path), change, reseal=True)
    assert survives(kind, path)


@pytest.mark.parametrize("numbers", [[0], [1], [2], [3, 4, 5, 6]], ids=str)
@given(random=st.randoms(use_true_random=True), changes=st.lists(TENSOR_CHANGES, min_size=1, max_size=2))
def test_changed_tensors_with_new_checksums(originals, numbers, path, random, changes):
    def change(_, tensors):
        for each, name in zip(changes, random.sample(sorted(tensors), len(changes)), strict=True):
            with suppress(RuntimeError, IndexError):  # not every change suits every tensor
                tensors[name] = each(tensors[name]).clone(memory_format=torch.contiguous_format)

    kind, original = originals[random.choice(numbers)]
    rewrite(shutil.copyfile(original, path), change, reseal=True)
    assert survives(kind, path)


def test_the_originals_work(originals):
    assert all(use(kind, original).isfinite().all() for kind, original in originals)
