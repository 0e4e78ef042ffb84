"""The `bench show` command."""

from pathlib import Path
from typing import Any

import click

from bench.cli import flags
from bench.cli.flags import list_option, option
from bench.schema.axes import parse_integers
from bench.utils.console import print_status
from bench.utils.errors import BenchError
from bench.utils.files import get_data_directory, write_atomically


@click.command("show")
@click.argument("image", required=False, type=flags.FILE)
@option("--dataset NAME", "The dataset that provides the image, if IMAGE is omitted. Default: mnist-demo.")
@option("--index N", "The index of the image in the dataset. Default: 0.", type=click.IntRange(0))
@list_option("--corruptions NAME,...", "Names or groups; see `bench list corruptions`. Default: all available.")
@list_option("--severities N,...", "Severities or ranges, such as 1,3-5. Default: all.")
@option("--reconstruct MODEL", "Also show each image's reconstruction by this model's autoencoder. Default: none.")
@option("--seed N", "The seed of the corruptions' random draws.", type=click.IntRange(0), default=0)
@flags.path_option("--out FILE", "The PNG file to write.", type=flags.FILE, default="corruptions.png")
@flags.plugin
@flags.data_dir
def command(image: Path | None, reconstruct: str | None, out: Path, **options: Any) -> None:
    """Draw one image under each corruption and severity.

    IMAGE is an image file. Without it, the image comes from --dataset.
    """
    from bench.data.catalog import open_dataset
    from bench.diagnostics.corruption_preview import CorruptionPreview
    from bench.plugins import load_plugins

    if image and (options["dataset"] or options["index"] is not None):
        raise BenchError("Pass either IMAGE, or --dataset and --index, but not both.")
    if image and reconstruct:
        raise BenchError("--reconstruct needs an image of the model's dataset. Replace IMAGE by --dataset and --index.")
    if out.suffix.lower() != ".png":
        raise BenchError(f"--out must end in .png, because the output is a PNG image; got {out}.")
    if image and image.exists() and out.exists() and out.samefile(image):
        raise BenchError(f"--out would overwrite the input image {image}. Choose another file.")
    load_plugins(options["plugins"], include_builtin=False)
    severities = options["severities"] and parse_integers("--severities", options["severities"])
    preview = CorruptionPreview(options["corruptions"], severities, options["seed"])
    if image:
        grid = preview.draw_file(image)
    else:
        dataset = open_dataset(options["dataset"] or "mnist-demo", get_data_directory(options["data_dir"]))
        if reconstruct:
            from bench.diagnostics.reconstructions import draw_reconstructions

            grid = draw_reconstructions(reconstruct, dataset, options["index"] or 0, preview)
        else:
            grid = preview.draw_dataset_image(dataset, options["index"] or 0)
    with write_atomically(out) as temporary_path:
        grid.save(temporary_path, "PNG")
    print_status(f"Wrote {out}.")
