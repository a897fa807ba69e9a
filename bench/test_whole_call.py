"""Whether a model keeps its speed: under `torch.compile`, and in `trajkern score` on real JPEGs."""

import subprocess
import sys
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

import pytest
import torch

import trajkern
from trajkern.cli.allocator import keep_freed_memory
from trajkern.data import ImageBatches, find_images
from trajkern.models import load_model

MODEL = "resnet50.a1_in1k"


def seconds(run, *arguments):
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


@pytest.fixture(scope="module")
def imagenette(request, tmp_path_factory):
    """The folder with `train` and `test`, from imagenette.zip in --data."""
    data, folder = request.config.getoption("data") or pytest.skip("needs --data"), tmp_path_factory.mktemp("images")
    with zipfile.ZipFile(data / "imagenette.zip") as archive:
        archive.extractall(folder)
    return folder / "imagenette"


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", MODEL])
@pytest.mark.parametrize("batch", [1, 8], ids="batch{}".format)
@pytest.mark.filterwarnings("error:.*runs it eagerly")
def test_a_compiled_model(record, note, imagenette, name, batch):
    """The medians over calls that alternate with those of the model alone, compiled by inductor."""
    loaded, found = load_model(name), find_images(imagenette / "test")
    model = loaded.model.to(memory_format=torch.channels_last)
    batches = list(ImageBatches(found.paths, loaded.preprocess, found.classes(), 8))
    scorer = trajkern.Scorer(model).fit(batches, progress=False)
    images = torch.cat([batch.inputs for batch in batches[:4]]).contiguous(memory_format=torch.channels_last)
    expected = scorer(images).score
    torch.compiler.reset()
    model.compile(dynamic=False)
    parts = images.split(batch)
    with torch.no_grad():
        torch.testing.assert_close(scorer(parts[0]).score, expected[:batch], rtol=1e-2, atol=1e-2)
        model(parts[0])
        pairs = [(seconds(model, part), seconds(scorer, part)) for part in 3 * parts]
    alone, scored = map(median, zip(*pairs, strict=True))
    record[f"Compiled {name}, batch {batch}"] = {"trajkern": scored, "the compiled model alone": alone}
    added = median(scored / alone - 1 for alone, scored in pairs)
    note(f"Scorer adds {added:.1%} to the compiled {name} at batch {batch}; the floor is 10%")


def command(*arguments):
    subprocess.run([sys.executable, "-m", "trajkern", *map(str, arguments), "--device", "cpu"], check=True)


def best_bare_time(paths):
    """Seconds for each image that is decoded already, in the fastest layout and batch size, and which those are."""
    keep_freed_memory()  # as the command does
    loaded, times = load_model(MODEL), {}
    (images, *_), *_ = ImageBatches(paths[:32], loaded.preprocess)
    for layout, sizes in (("contiguous_format", (4, 8)), ("channels_last", (2, 4, 8, 16, 32))):
        model = loaded.model.to(memory_format=getattr(torch, layout))
        for size in sizes:
            parts = images.contiguous(memory_format=getattr(torch, layout)).split(size)
            with torch.inference_mode():
                model(parts[0])
                times[f"{layout}, batch {size}"] = median(seconds(model, part) for part in parts) / size
    return min((time, setting) for setting, time in times.items())


def test_trajkern_score(record, note, imagenette, tmp_path):
    """Start-up is the time of the command for 16 images, and the rate comes from the further 384."""
    paths, file, few = find_images(imagenette / "train").paths, tmp_path / "scorer.safetensors", tmp_path / "few.txt"
    few.write_text("\n".join(map(str, paths[:16])))
    command("fit", imagenette / "test", "--model", MODEL, "--out", file)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        bare, setting = pool.submit(best_bare_time, paths).result()
    short, long = (
        seconds(command, "score", file, data, "--out", tmp_path / "scores.csv") for data in (few, imagenette / "train")
    )
    each = (long - short) / (len(paths) - 16)
    record["trajkern score, ResNet-50, an image"] = {"trajkern": each, f"the bare model ({setting})": bare}
    note(f"trajkern score has {bare / each:.2f} of the bare model's best rate; the floor is 0.9")
    note(f"It starts in {short - 16 * each:.1f} s")
