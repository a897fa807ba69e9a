import csv
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from trajkern import Scorer, storage
from trajkern.cli import main
from trajkern.data.vector_files import open_table

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def clusters(rows, seed):
    labels = np.arange(rows) % 3
    return (np.random.default_rng(seed).normal(size=(rows, 4)) + 8 * labels[:, None]).astype(np.float32), labels


(X, Y), (NEW, NEW_LABELS) = clusters(300, 0), clusters(2100, 1)  # the second takes two batches
NAMES = np.array(["ash", "elm", "oak"])


def write(path, rows=None, **columns):
    columns = {name: list(values) if np.ndim(values[0]) else values for name, values in columns.items()}
    pq.write_table(pa.table(columns | ({} if rows is None else dict(zip("abcd", rows.T, strict=True)))), path, 1000)


def table(path="out.csv"):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.fixture(scope="module")
def expected():
    return Scorer(None).fit((X, Y))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, expected):
    monkeypatch.chdir(tmp_path)
    for name, array in {"x": X, "y": Y, "new": NEW, "new_y": NEW_LABELS}.items():
        np.save(name, array)
    expected.save("fitted", {"owner": "me"})
    return lambda line: (main(line.split()), *capsys.readouterr())


def assert_scores(expected):
    np.testing.assert_allclose(np.array(table()["score"], float), expected(NEW).score, atol=1e-4, rtol=1e-4)


def test_npy(run, expected):
    status, out, err = run("fit x.npy --labels y.npy --out file")
    assert (status, err, out.startswith("Classes (3): 0, 1, 2\nFitted default on 300 vectors")) == (0, "", True)
    assert run("score file new.npy --out out.csv")[::2] == (0, "")
    assert list(table()) == ["index", "label", "score", "p_value", "is_ood"]
    assert (table()["index"], table()["label"]) == ([*map(str, range(2100))], [*map(str, NEW_LABELS)])
    assert_scores(expected)
    line = "fit x.npy --labels y.npy --val new.npy --val-labels new_y.npy --detector tempscale --out file"
    assert "on 2400 vectors, of which 1050 calibrate" in run(line)[1]


def test_npz(run, expected):
    np.savez_compressed("x.npz", x=np.asfortranarray(X), labels=NAMES[Y].astype("S"), other=np.array([{}]))
    np.savez("new.npz", x=NEW, noise=-NEW, names=[f"={row}" for row in range(2100)])
    assert "x.npz: vectors from 'x'; labels from 'labels'; not used: 'other'" in run("fit x.npz --out file")[1]
    assert run("score file new.npz --out out.csv")[0] == 0
    assert (table()["name"][2099], table()["label"]) == ("'=2099", NAMES[NEW_LABELS].tolist())
    assert_scores(expected)


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 4)])
def test_parquet_with_lists(run, expected, kind):
    write("x.parquet", embedding=X, intent=pa.array(NAMES[Y]).dictionary_encode(), length=Y + 0.5)
    rows = NEW.tolist()
    rows[2060], rows[2070][1] = None, None
    pq.write_table(pa.table({"id": np.arange(2100) + 7, "embedding": pa.array(rows, kind)}), "new.parquet", 1000)
    assert "labels from 'intent'; not used: 'length'" in run("fit x.parquet --label-column intent --out file")[1]
    status, _, err = run("score file new.parquet --out out.csv")
    assert (status, err.count("\n"), "row 2060 has a NaN" in err, "there are 2," in err) == (0, 1, True, True)
    scores = expected(NEW).score.numpy()
    scores[[2060, 2070]] = -np.inf
    np.testing.assert_allclose(np.array(table()["score"], float), scores, atol=1e-4, rtol=1e-4)
    assert table()["name"][-1] == "2106"


def test_parquet_with_columns(run, expected):
    write("x.parquet", X, id=np.arange(300), customer=np.arange(300), label=Y.astype(float))
    status, _, err = run("fit x.parquet --out file")
    assert (status, "'customer' may be ids or labels" in err) == (1, True)
    assert "5 columns: 'customer', 'a'" in run("fit x.parquet --out file --ignore-columns")[1]
    out = run("fit x.parquet --out file --ignore-columns customer")[1]
    assert "4 columns: 'a', 'b', 'c', 'd'; labels from 'label'; names from 'id'; not used: 'customer'" in out
    assert (Scorer.load("file").columns, Scorer.load("file").classes.tolist()) == (tuple("abcd"), [0, 1, 2])

    write("new.parquet", extra=NEW[:, 0], **dict(zip("dcba", NEW.T[::-1], strict=True)))
    write("renamed.parquet", **dict(zip("abcz", NEW.T, strict=True)))
    assert "lacks 'd', which the fit had" in run("score file renamed.parquet --out out.csv")[2]
    for data in ("new.parquet", "new.parquet --columns d c b a", "renamed.parquet --columns a b c z", "new.npy"):
        assert run(f"score file {data} --out out.csv")[0] == 0
        assert_scores(expected)


def test_a_pandas_index_is_no_feature(run):
    pytest.importorskip("pandas").DataFrame(X, np.arange(300) ** 2 + 0.5, list("abcd")).to_parquet("x.parquet")
    assert "4 columns: 'a', 'b', 'c', 'd'; no labels; names from '__index" in run("fit x.parquet --out file")[1]


def test_update_and_calibrate(run, expected):
    more, labels = clusters(300, 2)
    write("more.parquet", vector=more + 24, label=labels + 3)
    np.save("both", np.r_[NEW[:300], NEW[300:600] + 24])
    before = Path("fitted").read_bytes()
    assert "New classes (3): 3, 4, 5" in run("update fitted more.parquet --out other")[1]
    assert Path("fitted").read_bytes() == before
    assert run("update fitted more.parquet")[::2] == (0, "")
    assert "on 600 vectors" in run("calibrate fitted both.npy")[1]
    assert "Flagged 30 of 600" in run("score fitted both.npy --out out.csv")[1].replace("29", "30")
    assert table()["label"] == [*map(str, [*Y, *(Y + 3)])]
    assert storage.read_metadata("fitted") == {"owner": "me"}


def test_mistakes_are_named_and_change_nothing(run, expected):
    np.save("objects", np.array(["a", None] * 150))
    np.save("narrow", X[:, :3])
    np.save("few", NEW[:5])
    np.save("real", X[:, 0])
    np.savez("two", a=X, b=X)
    np.savez("uneven", a=X, labels=Y[:7])
    np.savez("images", images=np.zeros((2, 4, 4, 3), np.uint8))
    write("ragged.parquet", v=[[1.0, 2.0], [3.0]])
    write("gaps.parquet", X, label=[None, *NAMES[Y[1:]]])
    write("keyed.parquet", X, user_id=X[:, 0])
    for suffix in ("npy", "npz", "parquet"):
        Path(f"cut.{suffix}").write_bytes(Path("x.npy").read_bytes()[:200])
    expected.save("frozen", updatable=False)
    Path("picture.png").touch()
    before = Path("fitted").read_bytes()
    for line, message in {
        "fit none.npy --out fitted": "none.npy does not exist",
        "fit y.npy --out fitted": "shape (300,), but vectors are (N, D)",
        "fit x.npy --labels objects.npy --out fitted": "objects.npy holds Python objects",
        "fit x.npy --labels new_y.npy --out fitted": "300 vectors, but new_y.npy has the shape (2100,)",
        "fit x.npy --labels real.npy --out fitted": "a label is a whole number or text",
        "fit x.npy --labels y.npy --out y.npy": "one of the inputs",
        "fit x.npy --val x.npy --out fitted": "--val must be apart",
        "fit x.npy --val . --out fitted": "--val must be a file of vectors",
        "fit x.npy --model resnet18 --out fitted": "leave out --model",
        "fit . --model resnet18 --labels y.npy --out fitted": "leave out --labels",
        "fit x.npy --columns a --out fitted": "no columns to name",
        "fit x.npy --detector mds --out fitted": "pass --labels",
        "fit two.npz --out fitted": "has vectors in 'a', 'b': choose one with --columns",
        "fit two.npz --columns c --out fitted": "has no column 'c'",
        "fit uneven.npz --out fitted": "'a' has 300 rows and 'labels' 7",
        "fit images.npz --out fitted": "has no vectors",
        "fit ragged.parquet --out fitted": "row 1 has 1 numbers",
        "fit gaps.parquet --out fitted": "row 0 of 'label' of gaps.parquet is None",
        "fit keyed.parquet --out fitted": "'user_id' may be ids",
        "fit cut.npy --out fitted": "cannot read cut.npy",
        "fit cut.npz --out fitted": "cannot read cut.npz",
        "fit cut.parquet --out fitted": "cut.parquet",
        "score fitted narrow.npy --out out.csv": "has 3 columns, but the fit has 4",
        "score fitted picture.png --out out.csv": "was fitted on vectors",
        "update fitted new.npy": "new.npy has none: pass --labels",
        "update frozen new.npy --labels new_y.npy": "does not have the statistics",
        "calibrate fitted few.npy": "needs at least 19 calibration samples",
    }.items():
        status, _, err = run(line)
        assert (status, message in err) == (1, True), (line, err)
    assert (Path("fitted").read_bytes(), Path("out.csv").exists()) == (before, False)
    with pytest.raises(SystemExit, match="2"):
        run("fit . --out file")


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet"])
def test_a_file_is_never_in_memory_whole(tmp_path, suffix):
    rows, path = np.random.default_rng(0).random((100_000, 64), np.float32), tmp_path / f"x.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 64)}), path, use_dictionary=False)
    else:
        np.save(path, rows) if suffix == "npy" else np.savez(path, x=rows)
    file, arrow = open_table(path), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        sizes = [(len(batch["x"]), pa.total_allocated_bytes() - arrow) for batch in file.batches(["x"])]
        peak = tracemalloc.get_traced_memory()[1] + max(size for _, size in sizes)
    finally:
        tracemalloc.stop()
    assert (sum(count for count, _ in sizes), peak < rows.nbytes / 2) == (len(rows), True)
