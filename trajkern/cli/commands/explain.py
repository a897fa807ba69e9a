"""Show which transitions of one image were surprising, and its nearest training images, or its heat map."""

import argparse
from pathlib import Path

from PIL.Image import Image

from trajkern.cli.console import Status, print_notice
from trajkern.cli.heat_maps import check_can_overlay
from trajkern.cli.options import add_device_option, add_saved_model_options, positive
from trajkern.cli.outputs import check_output, write_figure
from trajkern.cli.saved import open_for_images
from trajkern.core.optional import import_optional
from trajkern.data import ImageScale, UnreadableImageError, read_image
from trajkern.data.scale import read_picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scorer", type=Path, metavar="FILE", help="what `trajkern fit` wrote")
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("--out", type=Path, metavar="PNG", help="also draw it, with the neighbours' pictures")
    parser.add_argument("--neighbours", type=positive, default=5, metavar="N", help="(default: %(default)s)")
    add_saved_model_options(parser)
    add_device_option(parser)


def run(options: argparse.Namespace) -> Status:
    image = read_image(options.image)
    if options.out:
        import_optional("matplotlib")
        check_output(options.out, [options.scorer, options.image, options.model and Path(options.model)])
    scorer, loaded = open_for_images(options)
    check_can_overlay(scorer, loaded.preprocess)
    explanation = scorer.explain(loaded.preprocess(image)[None], options.neighbours)
    print(explanation)
    if options.out:
        pictures = [_read_or_report(each.name, scorer.image_scale) for each in explanation.neighbours]
        write_figure(options.out, explanation.plot(read_picture(options.image, scorer.image_scale), pictures))
        print(f"Wrote {options.out}")
    return Status.OK


def _read_or_report(name: str | None, scale: ImageScale | None) -> Image | None:
    """Returns a training image, or None if it has no name or has become unreadable since the fit."""
    try:
        return read_picture(name, scale) if name else None
    except UnreadableImageError as error:
        print_notice(error)
        return None
