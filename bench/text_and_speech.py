"""AUROC and the measured false-alarm rate on text and on speech, with frozen models.

    python bench/text_and_speech.py DATA --cache CACHE

DATA holds clinc150.csv (split, label, text) and spoken_digits.zip (spoken_digits/SPLIT/DIGIT/SPEAKER_TAKE.wav).
Each model runs once, and a later run reads its activations from CACHE.
"""

import argparse
import csv
import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from backbones import load_activations
from scipy.io import wavfile
from scipy.signal import resample_poly
from tables import Row, mean, print_table, write_cases

import trajkern
from trajkern import Activations
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.head import choose_head

DETECTORS = ("default", "trajectory", "msp", "knn", "mdspp")
RATE = 0.05
PER_INTENT = {"train": 20, "val": 10, "test": 10}
TEXT_MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", {"add_pooling_layer": False}),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        {},
    ),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModel", {}),
}
SPEECH_MODELS = {"whisper": "openai/whisper-tiny"}
SECONDS = 2


class Case(NamedTuple):
    train: Activations
    val: Activations
    test: Activations
    ood: Activations


def cached(path: Path, extract: Callable[..., Activations], *arguments: Any) -> Activations:
    if not path.exists():
        acts = extract(*arguments)
        states = {f"state.{block:03}": state for block, state in enumerate(acts.states)}
        path.parent.mkdir(parents=True, exist_ok=True)
        trajkern.storage.write_tensors(path, {"features": acts.features, "labels": acts.labels, **states})
    return load_activations(path)


def read_clinc(data: Path, split: str) -> list[tuple[str, int]]:
    """Returns a split's sentences with their intents, evenly spaced within each intent. Out of scope is −1."""
    with (data / "clinc150.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["label"] for row in rows} - {"oos"})
    if split == "oos_test":
        return [(row["text"], -1) for row in rows if row["split"] == split]
    chosen = []
    for number, intent in enumerate(intents):
        texts = [row["text"] for row in rows if (row["split"], row["label"]) == (split, intent)]
        chosen += [(texts[i * len(texts) // PER_INTENT[split]], number) for i in range(PER_INTENT[split])]
    return chosen


def extract_text(name: str, data: Path, split: str) -> Activations:
    source, kind, options = TEXT_MODELS[name]
    model = getattr(transformers, kind).from_pretrained(source, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = read_clinc(data, split)
    order = np.argsort([len(tokenizer(text)["input_ids"]) for text, _ in rows], kind="stable")  # for little padding
    parts = (zip(*(rows[i] for i in order[start : start + 64]), strict=True) for start in range(0, len(rows), 64))
    batches = ((tokenizer(list(texts), padding=True, return_tensors="pt"), labels) for texts, labels in parts)
    return trajkern.extract(model, batches, progress=f"{name} on {split}")[np.argsort(order)]


def text_cases(name: str, options: argparse.Namespace) -> Iterator[Case]:
    files = {split: options.cache / f"{name}-{split}.safetensors" for split in ("train", "val", "test", "oos_test")}
    yield Case(*(cached(file, extract_text, name, options.data, split) for split, file in files.items()))


def extract_speech(name: str, data: Path, takes: range) -> Activations:
    model = transformers.AutoModel.from_pretrained(SPEECH_MODELS[name]).get_encoder()
    prepare = transformers.AutoFeatureExtractor.from_pretrained(SPEECH_MODELS[name], chunk_length=SECONDS)
    # A digit lasts about half a second, so Whisper's window of 30 s is cut short. It has 50 frames a second.
    frames = model.config.max_source_positions = 50 * SECONDS
    model.embed_positions = torch.nn.Embedding.from_pretrained(model.embed_positions.weight[:frames])
    sounds, digits = [], []
    with zipfile.ZipFile(data / "spoken_digits.zip") as archive:
        for path in sorted(Path(member) for member in archive.namelist() if member.endswith(".wav")):
            if int(path.stem.rpartition("_")[2]) in takes:
                rate, sound = wavfile.read(io.BytesIO(archive.read(path.as_posix())))
                sounds.append(resample_poly(sound / 2**15, prepare.sampling_rate, rate))
                digits.append(int(path.parent.name))
    options = {"sampling_rate": prepare.sampling_rate, "return_attention_mask": True, "return_tensors": "pt"}
    batches = ((prepare(sounds[i : i + 30], **options), digits[i : i + 30]) for i in range(0, len(sounds), 30))
    return trajkern.extract(model, batches, progress=name)


def speech_cases(name: str, options: argparse.Namespace) -> Iterator[Case]:
    """Holds out each of five pairs of digits in turn. Takes 0 to 2 are the data set's test split."""
    takes = {"train": range(5, 10), "val": range(3, 5), "test": range(3)}
    files = {split: options.cache / f"{name}-{split}.safetensors" for split in takes}
    sets = [cached(file, extract_speech, name, options.data, takes[split]) for split, file in files.items()]
    for pair in range(5):
        yield Case(*(acts[acts.labels // 2 != pair] for acts in sets), sets[2][sets[2].labels // 2 == pair])


def evaluate(case: Case, seed: int) -> Iterator[Row]:
    """Fits a linear head and the detectors on `train`, and calibrates on `val`, as `Scorer` does."""
    head = choose_head([case.train], True, seed, False)
    train, *others = map(head.apply, case)
    detectors = [trajkern.create_detector(name) for name in DETECTORS]
    trajkern.fit_together(detectors, train, head=head.fitted, seed=seed)
    accuracy = 100 * (others[1].logits.argmax(1) == others[1].labels).float().mean().item()
    for name, val, test, ood in zip(DETECTORS, *(trajkern.score_together(detectors, x) for x in others), strict=True):
        alarms, caught = ((Calibration(val).p_value(x) <= RATE).float().mean().item() for x in (test, ood))
        figures = {"auroc": trajkern.metrics.evaluate(test, ood).auroc, "false_alarms": alarms, "caught": caught}
        yield {"detector": name, "accuracy": accuracy} | {key: 100 * value for key, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the activations and each case's result")
    names = [*TEXT_MODELS, *SPEECH_MODELS]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", trajkern.errors.SmallDataWarning)
    rows: list[Row] = []

    def line(model: str) -> list[object]:
        cases = (text_cases if model in TEXT_MODELS else speech_cases)(model, options)
        rows.extend(
            {"model": model, "case": i, **row} for i, case in enumerate(cases) for row in evaluate(case, options.seed)
        )
        pairs = (
            [mean(rows, field, model=model, detector=name) for field in ("auroc", "false_alarms")] for name in DETECTORS
        )
        return [model, mean(rows, "accuracy", model=model), *(f"{auroc:.1f} / {alarms:.1f}" for auroc, alarms in pairs)]

    header = ["Model", "Accuracy", *(f"`{name}`" for name in DETECTORS)]
    print_table("AUROC / false alarms, in %", header, map(line, options.models))
    write_cases(options.cache / "text_and_speech.csv", rows)


if __name__ == "__main__":
    main()
