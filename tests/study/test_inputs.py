"""What a study file may name, and what its mistakes are answered with."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
import timm
import tiny_study
import torch
from PIL import Image
from tiny_study import write
from torchvision import transforms

from trajkern import study
from trajkern.data import UnreadableImageError
from trajkern.data.external import from_dataset
from trajkern.data.synthetic import UNIT_TESTS, unit_test_image
from trajkern.errors import CheckpointWarning, StudyError
from trajkern.study.config.models import _Preprocess, sample_images
from trajkern.study.config.presets import openood_sets
from trajkern.study.config.problems import Problems
from trajkern.study.config.spec import PreprocessSpec, read_study
from trajkern.study.config.splits import open_images_of

STUDIES = Path(__file__).parents[2] / "studies"
FIRST = f"factory = '{tiny_study.__file__}:build' }}"


def plan(folder, *changes):
    return study.dry_run(write(folder, *changes), folder / "out")


def write_benchmark(root, benchmark):
    """Four images of two classes for each of OpenOOD's lists."""
    sets, random = openood_sets(benchmark, root), np.random.default_rng(0)
    for listed in (*sets["id"].values(), sets["ood_val"], *sets["ood"]):
        names = [f"{listed['imglist'].stem}/{number}.png" for number in range(4)]
        for folder in (listed["imglist"].parent, listed["root"] / listed["imglist"].stem):
            folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(listed["root"] / name)
        listed["imglist"].write_text("".join(f"{name} {number % 2}\r\n" for number, name in enumerate(names)))


def write_mnist(folder, seed):
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(seed).integers(256, size=(6, 28, 28), dtype=np.uint8)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, *pixels.shape) + pixels.tobytes())
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 6) + bytes(range(6)))
    return pixels


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bootstrap", "bootstrapp", "unknown key 'bootstrapp', did you mean 'bootstrap'"),
        ('category = "a"', 'catgory = "a"', "model 1: unknown key 'catgory', did you mean 'category'"),
        ("resize = 8", "size = 8", "preprocess: unknown key 'size', did you mean 'resize'"),
        ('"synthetic", s', '"sinthetic", s', "ood 3 category: .* did you mean 'synthetic'"),
        ('"mds"', '"MDSP"', "no detector 'MDSP'; did you mean 'mdspp'"),
        ("epochs", "epoch", "default has no setting 'epoch'; did you mean 'epochs'"),
        ("epochs = 1", "epochs = 0", "epochs must be a positive integer"),
        ('"mds"', '"msp"', "two are called 'msp'"),
        ('"blobs"', '"blob"', "no unit test 'blob'; did you mean 'blobs'"),
        ('name = "second"', 'name = "first"', "two models are called 'first'"),
        ("bootstrap = 20", 'baseline = "frist"', "did you mean 'first'"),
        ("bootstrap = 20", "bootstrap = ", "study.toml is not TOML.*line 3"),
        ("grey.npz", r"C:\Users\grey.npz", "line 7.*a backslash starts an escape: write a path with /"),
        ("grey.npz", r"data\test.npz", r"ood 1 path: a backslash in 'data\\test.npz' was read as an escape"),
        ('"grey.npz"', r"'data\grey.npz'", "a backslash separates folders only on Windows"),
        (FIRST, r'factory = "models\net.py:build" }', "model 1 factory: a backslash in"),
        ("grey.npz", "gray.npz", "ood grey: .*gray.npz: No such file"),
        ('"grey.npz"', '"grey.npz", split = "test"', "split goes only with huggingface"),
        ('"grey.npz"', '"grey.npz", classes = [4]', "no class '4'"),
        ('path = "grey.npz"', 'imglist = "list.txt"', "imglist needs root"),
        ('path = "grey.npz"', 'torchvision = "Mnist", root = "."', "no data set 'Mnist'; did you mean 'MNIST"),
        ('ood_val = "ood_val', 'ood_val = "grey', "OOD val and grey share 30 images"),
        ('test = "test', 'test = "train', "ID train and ID test share"),
        ("[id]", '[id]\nval = "train.npz"', "ID train and ID val share 300"),
        ('"grey.npz"', '"test.npz"', "ID test and grey share 60"),
        ("resize = 8", "resize = 8, crop = 9", "preprocess: crop = 9 is larger"),
        ('"mds"', '{ name = "knn", k = 5, grid = { k = [1] } }', "both a value and a grid for k"),
        (FIRST, 'source = "resnet18.a1_in1" }', "model first: timm's resnet18 has no weights"),
        (FIRST, 'source = "resnet1B" }', "did you mean 'resnet18'"),
        (FIRST, 'architecture = "resnet18", weights = "none.pt" }', "none.pt does not exist"),
        (":build' }", ":biuld' }", "no class or function 'biuld'; did you mean 'build'"),
        ('category = "a"', 'layers = ["blocks.9"]', "model first: the model has no layer 'blocks.9'"),
        ("preprocess =", "# ", "model first: it has no preprocessing"),
    ],
)
def test_a_mistake_is_named_before_any_work(tmp_path, old, new, message):
    with pytest.raises(StudyError, match=message):
        study.run(write(tmp_path, (old, new)), tmp_path / "out")
    assert not (tmp_path / "out/cache/activations").exists()


def test_several_mistakes_are_named_at_once(tmp_path):
    with pytest.raises(StudyError) as caught:
        plan(tmp_path, ('"mds"', '"mdz"'), ("grey.npz", "a"), ("yellow.npz", "b"))
    assert len(caught.value.problems) == 3


def test_a_study_file_as_windows_saves_it(tmp_path):
    path = write(tmp_path, ('"grey",', '"grisé",'))
    clean, text = read_study(path), path.read_text("utf-8").replace("\n", "\r\n\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_study(path) == clean
    for encoding in ("cp1252", "utf-16"):
        path.write_bytes(text.encode(encoding))
        with pytest.raises(StudyError, match="save it as UTF-8"):
            read_study(path)


def test_a_folder_of_photographs_from_a_mac(tmp_path):
    (tmp_path / "photos/cre\u0300me").mkdir(parents=True)
    Image.new("RGB", (3000, 1500)).save(tmp_path / "photos/cre\u0300me/a.jpg")
    change = (
        'train = "train.npz"\ntest = "test.npz"',
        'train = "train.npz"\ntest = { path = "photos", classes = ["cr\u00e8me"] }',
    )
    spec, problems = read_study(write(tmp_path, change))[0], Problems()
    noise = open_images_of(spec, tmp_path, problems)["ood noise"]
    assert noise.read(noise.keys[0]).size == (1024, 512)

    (tmp_path / "photos/cre\u0300me/b.jpg").symlink_to("moved.jpg")
    with pytest.raises(StudyError, match=r"b\.jpg links to moved\.jpg, which does not exist"):
        plan(tmp_path, change)


def test_a_dry_run_lists_the_work_and_writes_nothing(tmp_path):
    text = str(plan(tmp_path, ('"mds"', '"odin"'), (FIRST, 'source = "test_resnet.r160_in1k" }')))
    assert "second: extract 470 of 470 images, run 5 of 5 detectors, with gradients for odin" in text
    assert re.search("first: .* GB more cache; not yet loaded", text)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("benchmark_name", ["cifar10", "cifar100", "imagenet200", "imagenet"])
def test_openood_presets(tmp_path, benchmark_name):
    write_benchmark(tmp_path, benchmark_name)
    given = {"openood": {"benchmark": benchmark_name, "root": tmp_path}, "model": [{"factory": tiny_study.build}]}
    checked = study.dry_run(given, tmp_path)
    names = {category: [s.name for s in checked.splits.ood if s.category == category] for category in ("near", "far")}
    if benchmark_name.startswith("cifar"):
        other = "cifar10" if benchmark_name == "cifar100" else "cifar100"
        assert names == {"near": [other, "tin"], "far": ["mnist", "svhn", "texture", "places365"]}
        assert checked.models[0].std[0] == pytest.approx(0.2675 if other == "cifar10" else 0.2470, abs=1e-4)
    else:
        assert names == {"near": ["ssb_hard", "ninco"], "far": ["inaturalist", "textures", "openimage_o"]}
        assert "images_classic" in checked.splits.ood[3].images.keys[0].parts
    assert checked.splits.train.images.labels == [0, 1, 0, 1]

    (missing := checked.splits.test.images.keys[2]).unlink()
    with pytest.raises(StudyError, match=f"{missing.name}, named in"):
        study.dry_run(given, tmp_path)


def test_the_shipped_study_files(tmp_path):
    assert len(read_study(STUDIES / "imagenette.toml")[0].model) == 4
    write_benchmark(tmp_path / "data/openood", "imagenet")
    for seed, name in enumerate(("MNIST", "FashionMNIST")):
        write_mnist(tmp_path / "data" / name / "raw", seed)
    text = (STUDIES / "training-effects.toml").read_text().replace(", download = true", "")
    (tmp_path / "study.toml").write_text(text.replace('synthetic = "all"', 'synthetic = "all", count = 1'))
    checked = study.dry_run(tmp_path / "study.toml", tmp_path)
    assert (len(checked.unopened), len(checked.detectors), len(checked.splits.ood)) == (11, 21, 8)


def test_torchvision_and_hugging_face_data(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    pixels = write_mnist(tmp_path / "MNIST/raw", 0)
    table = {"img": [Image.fromarray(image) for image in pixels], "fine": list(range(6))}
    features = datasets.Features({"img": datasets.Image(), "fine": datasets.ClassLabel(num_classes=6)})
    datasets.Dataset.from_dict(table, features).to_parquet(tmp_path / "table/test.parquet")
    options = f"options = {{ cache_dir = '{tmp_path}/hf' }}"
    first, second, _ = plan(
        tmp_path,
        ('path = "grey.npz"', 'torchvision = "MNIST", root = ".", options = { train = false }, exclude = [1]'),
        ('path = "yellow.npz"', f'huggingface = "table", split = "test", exclude = [1], {options}'),
    ).splits.ood
    assert (len(first.images), first.hash) == (5, second.hash)
    assert (np.asarray(second.images.read(second.images.keys[1]))[:, :, 0] == pixels[2]).all()

    table["img"][3] = {"bytes": b"broken", "path": None}
    datasets.Dataset.from_dict(table, features).to_parquet(tmp_path / "broken/test.parquet")
    images = (
        plan(tmp_path, ('path = "grey.npz"', f'huggingface = "broken", split = "test", {options}')).splits.ood[0].images
    )
    with pytest.raises(UnreadableImageError, match=r"row 3 of .*broken"):
        images.read(3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"state_dict": {f"module.{name}": tensor for name, tensor in weights.items()}, "epoch": 3},
        lambda weights: {"net": weights},
        lambda weights: {"state_dict": {f"model.{n}": t for n, t in weights.items()} | {"loss.weight": torch.ones(1)}},
        lambda weights: {"model": {f"module.{p}model.{n}": t for p in ("", "attacker.") for n, t in weights.items()}},
    ],
)
def test_a_wrapped_checkpoint_is_the_same_model_as_a_plain_one(tmp_path, wrap):
    weights, keys = timm.create_model("test_resnet", num_classes=3).state_dict(), []
    for content in (weights, wrap(weights)):
        torch.save(content, tmp_path / "w.pt")
        keys.append(plan(tmp_path, (FIRST, 'architecture = "test_resnet", weights = "w.pt" }')).models[0].key)
    assert keys[0] == keys[1]


def test_random_preprocessing_is_refused(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.chdir(tmp_path)
    augment = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    given = {
        "id": {"train": "train.npz", "test": "test.npz"},
        "ood": [{"name": "g", "category": "far", "path": "grey.npz"}],
    }
    with pytest.raises(StudyError, match="preprocessing is random"):
        study.dry_run(given | {"model": [{"factory": lambda: (tiny_study.build(), augment)}]})


def test_the_preprocessing_is_torchvisions():
    spec = PreprocessSpec(resize=256, crop=224)
    steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()
    peer = transforms.Compose([*steps, transforms.Normalize(spec.mean, spec.std)])
    for image in sample_images():
        torch.testing.assert_close(_Preprocess(spec, False)(image), peer(image))


def test_the_synthetic_images():
    (source,) = sources = sample_images()[:1]
    images = {name: np.asarray(unit_test_image(name, 0, sources)) for name in UNIT_TESTS}
    assert len({image.tobytes() for image in images.values()}) == 17
    assert {image.shape for image in images.values()} == {(301, 457, 3)}

    def colours(name):
        return len(np.unique(images[name].reshape(-1, 3), axis=0))

    assert (images["black"].max(), images["white"].min(), np.ptp(images["grey"]), colours("monochrome")) == (
        0,
        255,
        0,
        1,
    )
    assert set(np.unique(images["Rademacher"])) == {0, 255} >= set(np.unique(images["tricolour_primary"]))
    assert colours("tricolour") == 3
    assert (images["horizontal_stripes"] == images["horizontal_stripes"][:, :1]).all()
    assert (images["vertical_stripes"] == images["vertical_stripes"][:1]).all()
    assert sorted(images["pixel_perm"].reshape(-1, 3).tolist()) == sorted(np.reshape(source, (-1, 3)).tolist())
    assert np.ptp(images["low_freq_channelfullscale"], (0, 1)).tolist() == [255] * 3
    assert np.abs(np.diff(images["low_freq"].astype(int), axis=0)).max() < 20
    assert images["blobs"][images["blobs"] > 0].min() == 191
    assert (np.asarray(unit_test_image("uni", 0, sources)) == images["uni"]).all()
    assert (np.asarray(unit_test_image("uni", 0, sources, seed=1)) != images["uni"]).any()


def test_an_image_folders_target_transform_is_applied(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name / "0.png")
    folder = pytest.importorskip("torchvision.datasets").ImageFolder(tmp_path, target_transform=lambda label: 1 - label)
    assert from_dataset(folder).labels == [1, 0]


def test_a_study_chooses_among_a_checkpoints_weights_and_networks(tmp_path):
    raw, average = (timm.create_model("test_resnet", in_chans=1).state_dict() for _ in range(2))
    torch.save({"state_dict": raw, "state_dict_ema": average}, tmp_path / "w.pt")

    def model(choices):
        return plan(tmp_path, (FIRST, f'architecture = "test_resnet", weights = "w.pt"{choices} }}')).models[0]

    with pytest.warns(CheckpointWarning, match="moving average"):
        unchosen = model("")
    assert unchosen.std == (0.25,)
    assert model(", ema = false").key != unchosen.key
    assert model(', ema = true, arguments = { global_pool = "max" }').load()[0].global_pool.pool_type == "max"
