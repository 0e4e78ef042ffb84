"""Label the images of a flat ImageNet validation directory from one of the published label files."""

import re
from collections import defaultdict
from pathlib import Path

from bench.data.directory_scan import ClassImages, list_directory
from bench.data.imagenet_classes import get_wordnet_ids
from bench.data.text_list import read_rows
from bench.utils.errors import BenchError

DEVKIT_LABELS = "ILSVRC2012_validation_ground_truth.txt"
LABEL_FILES = (
    "LOC_val_solution.csv",  # Kaggle
    "imagenet_2012_validation_synset_labels.txt",  # TensorFlow
    "val.txt",  # Caffe
    "val_map.txt",  # MLPerf
    f"ILSVRC2012_devkit_t12/data/{DEVKIT_LABELS}",
    DEVKIT_LABELS,
)


def find_label_file(*directories: Path) -> Path | None:
    """Return the first of `LABEL_FILES` that exists in one of `directories`, or None."""
    return next((path for name in LABEL_FILES for root in directories if (path := root / name).is_file()), None)


def group_by_label_file(directory: Path, label_path: Path) -> ClassImages:
    """Map each WordNet ID to the images in `directory` that the file `label_path` assigns to it."""
    wordnet_ids = get_wordnet_ids()
    if label_path.name == DEVKIT_LABELS:
        class_by_label = _read_devkit_classes(label_path.with_name("meta.mat"))
    else:
        class_by_label = {label: wnid for index, wnid in enumerate(wordnet_ids) for label in (wnid, str(index))}
    class_by_stem = {}
    for row_number, row in enumerate(read_rows(label_path), 1):
        fields = re.findall(r'[^\s,;"]+', " ".join(row))
        # A file with one column lists the images in the order of their numbers.
        name, label = fields[:2] if len(fields) > 1 else (f"ILSVRC2012_val_{row_number:08}", "".join(fields))
        class_by_stem[Path(name).stem] = class_by_label.get(label)
    class_images = defaultdict(list)
    for name in list_directory(directory).images:
        if (wnid := class_by_stem.get(Path(name).stem)) is None:
            raise BenchError(
                f"{label_path} assigns no ImageNet class to {directory / name}. Restore the file: a label is a "
                f"WordNet ID such as {wordnet_ids[0]}, or an index from 0 to {len(wordnet_ids) - 1}."
            )
        class_images[wnid].append(name)
    return {wnid: tuple(names) for wnid, names in class_images.items()}


def _read_devkit_classes(path: Path) -> dict[str, str]:
    """Map the devkit's class IDs to WordNet IDs. They are not in the order of a model's outputs."""
    from scipy.io import loadmat

    try:
        synsets = loadmat(str(path), simplify_cells=True)["synsets"]
        return {str(int(synset["ILSVRC2012_ID"])): synset["WNID"] for synset in synsets}
    except Exception as error:  # SciPy raises many exception types for a damaged file
        raise BenchError(
            f"The numbers in {DEVKIT_LABELS} are defined by {path}, which cannot be read: {error}. "
            "Unpack ILSVRC2012_devkit_t12.tar.gz in the ImageNet directory."
        ) from error
