"""A file that has changed since it was saved is refused."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from children import cap, in_a_child, needs_linux, status_bytes
from editing import flip, layout, rewrite, write_hollow
from tiny_net import TinyNet, batches, images

from trajkern import PathClassifier, Scorer, extract
from trajkern.errors import FileFormatError
from trajkern.io import checksums, memory, storage
from trajkern.ops import KnnBank, backend

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = images(70)[0].flatten(1)[:, :20]
SCORER = {"format": "trajkern-scorer", "scorer": "{}"}


@pytest.fixture(scope="module")
def scorer():
    return Scorer(TinyNet()).fit(batches(90, names=["red", "green", "blue"]))


@pytest.fixture
def path(scorer, tmp_path):
    scorer.save(tmp_path / "scorer", {"model": "tiny"})
    return tmp_path / "scorer"


def load(path, **options):
    return Scorer.load(path, TinyNet(), **options)


def test_a_flipped_bit_anywhere_is_refused(path):
    entries, start = layout(path)
    del entries["__metadata__"]
    ends = [(start + first, start + end - 1) for first, end in (each["data_offsets"] for each in entries.values())]
    random = np.random.default_rng(0)
    for position in [*range(8), *random.choice(start - 8, 400), *np.ravel(ends).clip(start, path.stat().st_size - 1)]:
        flip(path, position, bit := int(random.integers(8)))
        with pytest.raises(FileFormatError, match=path.name):
            load(path)
        flip(path, position, bit)
    assert load(path).calibration_size == 19


def change_tensor(name, change):
    return lambda _, tensors: tensors.update({name: change(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    "change",
    [
        change_tensor("calibration.scores", lambda scores: scores + 1),
        change_tensor("calibration.scores", lambda scores: scores.view(torch.int32)),
        change_tensor("head.weight", lambda weight: weight.view(weight.shape[::-1])),
        lambda _, tensors: [tensors.pop(name) for name in ("head.weight", "head.bias")],
        lambda _, tensors: tensors.update({"head.classes": torch.arange(3)}),
        lambda header, _: header.update(scorer=header["scorer"].replace("0.05", "0.5")),
        lambda header, _: header.update(metadata='{"model": "other"}'),
        lambda header, _: header.update(format_version="1"),
        lambda header, _: header.pop("checksum"),
        lambda header, _: header.pop("tensors"),
    ],
)
def test_an_edit_that_leaves_a_valid_file_is_refused(path, change):
    rewrite(path, change)
    with pytest.raises(FileFormatError, match="damaged"):
        load(path)


def test_another_tool_may_rewrite_it_and_add_a_key(scorer, path):
    rewrite(path, lambda header, _: header.update(licence="MIT"))
    assert torch.equal(load(path)(images(5)[0]).score, scorer(images(5)[0]).score)


@pytest.mark.skipif(not backend.cpu_targets(), reason="only the CPU kernels have an index")
@pytest.mark.parametrize("name", ["rows", "index.tails"])
def test_a_large_banks_index_is_checked_at_once_and_its_rows_on_request(tmp_path, monkeypatch, name):
    monkeypatch.delenv(backend.VARIABLE, raising=False)
    monkeypatch.setattr(storage, "MAPPED_BYTES", 1000)
    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 999)
    KnnBank(ROWS).save(path := tmp_path / "bank")
    assert len(KnnBank.load(path, verify=True)) == 70
    entries, start = layout(path)
    flip(path, start + entries[name]["data_offsets"][1] - 4)
    with pytest.raises(FileFormatError, match=f"'{name}' has changed"):
        KnnBank.load(path, verify=name == "rows")
    if name == "rows":
        assert len(KnnBank.load(path)) == 70


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
@pytest.mark.parametrize("mapped_bytes", [1, storage.MAPPED_BYTES])
def test_banks_of_every_format_version_still_load(version, mapped_bytes, monkeypatch):
    """Each holds its index, as a large one does."""
    monkeypatch.setattr(storage, "MAPPED_BYTES", mapped_bytes)
    queries = images(9, seed=1)[0].flatten(1)[:, :20]
    expected = torch.cdist(queries.double(), ROWS.double()).square().topk(4, largest=False)
    distances, indices = KnnBank.load(FIXTURES / f"bank{version}.safetensors").topk(queries, 4)
    torch.testing.assert_close((distances, indices), (expected.values.float(), expected.indices))


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
def test_classifiers_of_every_format_version_still_load(version):
    test = extract(TinyNet(), batches(60, seed=1, names=["red", "green", "blue"]))
    assert PathClassifier.load(FIXTURES / f"classifier{version}.safetensors").accuracy(test) == 1


def test_saving_gives_a_version_1_file_checksums(tmp_path):
    path = shutil.copy(FIXTURES / "bank1.safetensors", tmp_path)
    with pytest.raises(FileFormatError, match="no checksums"):
        KnnBank.load(path, verify=True)
    KnnBank.load(path).save(path)
    assert torch.equal(KnnBank.load(path, verify=True).rows, ROWS)


def redescribe(change):
    def edit(header, _):
        change(description := json.loads(header["scorer"]))
        header["scorer"] = json.dumps(description)

    return lambda path: rewrite(path, edit, reseal=True)


def add_parts(count, **entry):
    return redescribe(lambda it: (parts := it["detector"]["parts"]).extend([parts[0] | entry] * count))


def fusion_of(count):
    msp = {"kind": "msp", "settings": {}}
    return msp if count == 1 else {"kind": "fusion", "settings": {"base": fusion_of(count - 1), "complement": msp}}


def long_header(path):
    path.write_bytes((1 << 30).to_bytes(8, "little"))
    os.truncate(path, 8 + (1 << 30))


@needs_linux
@pytest.mark.parametrize(
    ("inflate", "message"),
    [
        (long_header, "header too large"),
        (lambda path: write_hollow(path, SCORER, {f"{n}": (1, 1) for n in range(100_001)}), "limit of 100,000"),
        (lambda path: write_hollow(path, SCORER, {f"{n}": (1 << 27, 1) for n in range(8000)}), "limit of this machine"),
        (lambda path: write_hollow(path, SCORER, {"head.weight": (1 << 40, 0)}), "limit of 16,777,216"),
        (lambda path: write_hollow(path, SCORER | {"scorer": "[" * 10**6}, {}), "recursion"),
        (redescribe(lambda it: it["classes"].update(dtype="<U500000000")), "limit of 1,073,741,824"),
        (add_parts(1000), "limit of 1,000"),
        (add_parts(1), "damaged"),
        (add_parts(1, **fusion_of(200)), "limit of 32"),
        (add_parts(1, kind="gram", settings={"orders": 10**9}), "limit of 1,000"),
    ],
)
def test_a_size_past_its_limit_is_refused_in_little_memory_and_time(path, inflate, message):
    def refuse():
        cap(megabytes=300, seconds=5)
        with pytest.raises(FileFormatError, match=message):
            load(path)

    inflate(path)
    assert in_a_child(refuse) == 0


@needs_linux
@pytest.mark.parametrize(
    ("shapes", "kind", "message"),
    [
        ({"rows": (1 << 31, 1)}, "RLIMIT_DATA", "limit of 2,147,483,647 rows"),
        ({"rows": (64, 1 << 23)}, "RLIMIT_DATA", "of 4,194,304 values"),
        ({"rows": (10**7, 1000)}, "RLIMIT_DATA", r"has 40.0 GB.* limit of this process's .* GB \(ulimit -d\)"),
        ({"rows": (10**7, 1000)}, "RLIMIT_AS", r"has 40.0 GB.* limit of this "),
        ({"other": (10**7, 1000)}, "RLIMIT_AS", r"40.0 GB.* limit of this "),
    ],
)
def test_a_large_file_under_a_memory_cap_is_refused_at_once(tmp_path, shapes, kind, message):
    def refuse():
        resource = pytest.importorskip("resource")
        used = status_bytes("VmData" if kind == "RLIMIT_DATA" else "VmSize")
        resource.setrlimit(getattr(resource, kind), 2 * (used + (300 << 20),))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        with pytest.raises(FileFormatError, match=message):
            KnnBank.load(path)

    write_hollow(path := tmp_path / "bank", {"format": "trajkern-bank", "bank": "{}"}, shapes)
    assert in_a_child(refuse) == 0


@needs_linux
def test_a_containers_limit_is_named(path, tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_CONTAINER_FILES", [limit])
    load(path)
    limit.write_text("100\n")
    with pytest.raises(FileFormatError, match="limit of this container's"):
        load(path)


@needs_linux
def test_rows_may_be_larger_than_the_memory(tmp_path):
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this system reserves memory for every mapping")
    rows = os.sysconf("SC_PHYS_PAGES")
    write_hollow(path := tmp_path / "bank", {"format": "trajkern-bank", "bank": "{}"}, {"rows": (rows, 4096)})
    with storage.read(path, "bank") as (_, tensors):
        assert tensors["rows"][-1].tolist() == [0] * 4096


@pytest.mark.parametrize("tensor", [torch.ones(1, 4)[:, 0], torch.from_numpy(np.zeros(0)), torch.tensor(True)])
def test_a_tensor_of_one_value_or_none_has_a_checksum(tensor, tmp_path):
    storage.write(tmp_path / "file", {}, {"it": tensor}, {})
    with storage.read(tmp_path / "file") as (_, tensors):
        assert torch.equal(tensors["it"], tensor)
