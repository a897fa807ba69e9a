"""Find the outliers, duplicates and likely wrong labels of a data set. No file of it is changed."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize

from trajkern.auditing import Audit, audit
from trajkern.auditing.main import check_k
from trajkern.cli.columns import Columns
from trajkern.cli.console import SkippedImages, Status, print_classes
from trajkern.cli.images import choose_memory_format, chosen_scale, image_batches
from trajkern.cli.options import add_device_option, add_model_options, model_of, positive
from trajkern.cli.outputs import check_output
from trajkern.cli.report.findings import sections_of
from trajkern.cli.report.page import Item, write_report
from trajkern.cli.report.scores import vector_name
from trajkern.cli.vectors import VectorFile, add_vector_options, takes_vectors
from trajkern.core.cautions import caution, collecting_cautions
from trajkern.core.devices import scoring_device
from trajkern.core.labels import sorted_labels
from trajkern.core.progress import progress_bar
from trajkern.data import ImageFiles, ImageScale, find_images
from trajkern.data.vector_files import is_vector_file
from trajkern.data.vectors import as_vectors
from trajkern.io.tables import write_csv
from trajkern.models import Recorder

_TABLE, _PAGE = "audit.csv", "report.html"


class _Rows(NamedTuple):
    """`keys` has each image's path, or each vector's index."""

    vectors: torch.Tensor
    keys: Sequence[Any]
    labels: list[Any] | None
    names: list[str] | None = None
    scale: ImageScale | None = None

    def item(self, row: int) -> Item:
        key, label = self.keys[row], None if self.labels is None else self.labels[row]
        if isinstance(key, Path):
            return Item(key, label, key)
        return Item(vector_name(key, None if self.names is None else self.names[row]), label)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data = "a folder of images, with a subfolder per class if it has any, a .txt list, or an .npy, .npz or Parquet file"
    parser.add_argument("data", type=Path, metavar="DATA", help=data)
    add_model_options(parser, required=False)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help=f"for {_TABLE} and {_PAGE}")
    parser.add_argument("--against", type=Path, metavar="DATA", help="a second set, to find the overlap with")
    parser.add_argument("--no-labels", action="store_true", help="take no subfolder or column for a class")
    neighbours = "how many judge a row; more similar strays hide each other (default: %(default)s)"
    parser.add_argument("--neighbours", type=positive, default=32, metavar="K", help=neighbours)
    parser.add_argument("--metric", choices=["cosine", "l2"], help="(default: cosine from 32 columns on)")
    add_device_option(parser)
    parser.add_argument("--batch-size", type=positive, metavar="N", help="(default: 8 to 32 on a CPU, else 32)")
    add_vector_options(parser, labels=True, val=False)
    parser.set_defaults(usage_error=parser.error)


def run(options: argparse.Namespace) -> Status:
    if not (is_vectors := takes_vectors(options)) and options.model is None:
        options.usage_error(
            "the following arguments are required: --model, unless DATA is an .npy, .npz or Parquet file"
        )
    if options.no_labels and (options.labels or options.label_column):
        raise ValueError("--no-labels contradicts --labels and --label-column")
    if options.against is not None and is_vector_file(options.against) != is_vectors:
        raise ValueError(f"--against must be {'a file of vectors' if is_vectors else 'images'}, as DATA is")
    check_k(options.neighbours)
    skipped = SkippedImages()
    with collecting_cautions() as cautions:  # for the page, whose reader may not see the terminal
        rows, other = _open_vectors(options) if is_vectors else _open_images(options, skipped)
    if rows.labels is not None:  # subfolders such as train and test would pass for classes unnoticed
        print_classes("Classes", sorted_labels(rows.labels))
    second = None if other is None else other.vectors
    if second is not None and second.shape[1] != rows.vectors.shape[1]:
        raise ValueError(
            f"{options.against} has vectors of {second.shape[1]} columns, but {options.data} has "
            f"{rows.vectors.shape[1]}: make both with one model"
        )
    found = audit(
        rows.vectors.to(scoring_device(options.device)),
        rows.labels,
        other=second,
        k=options.neighbours,
        metric=options.metric,
    )

    table = _table(found, rows, other)
    write_csv(options.out / _TABLE, list(table), zip(*table.values(), strict=True))
    summary = str(found).splitlines() + [f"Unreadable images left out: {skipped.count:,}"] * bool(skipped.count)
    sections = sections_of(found, rows.item, None if other is None else other.item)
    title, warned = f"Audit of {options.data}", [*cautions, *found.cautions]
    write_report(options.out / _PAGE, title, summary, warned, sections, found.score, found.is_outlier, rows.scale)
    print(found, f"Wrote {options.out / _TABLE} and {options.out / _PAGE}", sep="\n")
    return skipped.finish()


def _prepare_folder(options: argparse.Namespace, inputs: list[Path | None]) -> None:
    if options.out.exists() and not options.out.is_dir():
        raise ValueError(f"cannot write in {options.out}: it is a file, and --out takes a folder")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in (_TABLE, _PAGE):
        check_output(options.out / name, [options.data, options.against, *inputs])


def _open_vectors(options: argparse.Namespace) -> tuple[_Rows, _Rows | None]:
    file = VectorFile.of(options, Columns(), labelled=not options.no_labels)
    second = None if options.against is None else file.alike(options.against, labelled=False)
    _prepare_folder(options, [options.labels])
    return _read(file, options.data), None if second is None else _read(second, options.against)


def _read(file: VectorFile, path: Path) -> _Rows:
    if not file.rows:
        raise ValueError(f"{path} has no rows")
    vectors, labels, names = zip(*file, strict=True)
    return _Rows(
        as_vectors(np.concatenate([np.asarray(batch) for batch in vectors]), str(path)),
        range(file.rows),
        np.concatenate(labels).tolist() if file.has_labels else None,
        [name for batch in names for name in batch] if file.columns.name else None,
    )


def _open_images(options: argparse.Namespace, skipped: SkippedImages) -> tuple[_Rows, _Rows | None]:
    files = find_images(options.data)
    classes = None if options.no_labels else _classes(files)
    others = [] if options.against is None else find_images(options.against).paths
    _prepare_folder(options, [Path(options.model), *files.paths, *others])
    scale, loaded = chosen_scale(options, files.paths), model_of(options)
    preprocess = scale.applied_to(loaded.preprocess)
    recorder = Recorder(loaded.model.to(options.device), options.layers or [])
    choose_memory_format(loaded, None)

    def record(source: Path, paths: list[Path], labels: list[str] | None) -> _Rows:
        vectors, read, known = torch.empty(0), list[Path](), list[Any]()
        batches = image_batches(options, paths, preprocess, skipped, labels)
        for batch in progress_bar("Running the model", " batches", True, batches):
            acts = recorder(batch.inputs)
            values = torch.cat([normalize(state) for state in acts.states], 1) if acts.states else acts.features
            assert values is not None
            if not read:  # small tensors that live on between a model's large ones would fragment the heap
                vectors = torch.empty(len(paths), values.shape[1])
            vectors[len(read) : len(read) + len(values)] = values
            read += batch.paths
            known += batch.labels or []
        if not read:
            raise ValueError(f"no image in {source} could be read")
        return _Rows(vectors[: len(read)], read, known or None, scale=scale)

    return record(options.data, files.paths, classes), record(options.against, others, None) if others else None


def _classes(files: ImageFiles) -> list[str] | None:
    try:
        return files.classes()
    except ValueError as error:
        caution(f"{error}. Until then, no label is checked")
        return None


def _table(found: Audit, rows: _Rows, other: _Rows | None) -> dict[str, Sequence[Any]]:
    def keys(places: torch.Tensor, of: _Rows) -> list[Any]:
        return [None if place < 0 else of.keys[place] for place in places.tolist()]

    table: dict[str, Sequence[Any]] = {"path" if isinstance(rows.keys[0], Path) else "index": rows.keys}
    if rows.names is not None:
        table["name"] = rows.names
    table["score"], table["is_outlier"] = found.score.tolist(), found.is_outlier.tolist()
    table["duplicate_of"] = keys(found.duplicate_of, rows)
    unlabelled = [None] * len(found)
    table["label"] = rows.labels or unlabelled
    table["suggested_label"] = unlabelled if found.suggested_label is None else found.suggested_label.tolist()
    table["is_mislabelled"] = found.is_mislabelled.tolist()
    table["label_score"] = unlabelled if found.label_score is None else found.label_score.tolist()
    if found.duplicate_in_other is not None and other is not None:
        table["duplicate_in_other"] = keys(found.duplicate_in_other, other)
    return table
