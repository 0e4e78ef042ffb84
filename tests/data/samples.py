"""Helpers that write small copies of the datasets' layouts and read them back."""

import numpy as np
from PIL import Image

from bench.data.base import Preprocess
from bench.data.catalog import open_dataset

TENCH, GOLDFISH, TISSUE = "n01440764", "n01443537", "n15075141"  # ImageNet's classes 0, 1 and 999
AS_STORED = Preprocess()


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def write_classes(root, classes=("cat", "dog"), per_class=3, image_size=8, seed=0, name="{}.png"):
    for label, class_name in enumerate(classes):
        for index in range(per_class):
            image = make_noise(image_size, image_size, 3, seed=(seed, label, index))
            save_image(root / class_name / name.format(index), image)
    return root


def write_cifar_c(data_dir, corruptions, count=4, directory_name="CIFAR-10-C"):
    pixels, directory = make_noise(5 * count, 32, 32, 3), data_dir / directory_name
    directory.mkdir(exist_ok=True)
    for corruption in corruptions:
        np.save(directory / f"{corruption}.npy", pixels)
    np.save(directory / "labels.npy", np.tile(np.arange(count) % 10, 5).astype(np.uint8))
    return pixels


def open_images(spec, data_dir=None, corruption="clean", severity=0, *, limit=None, preprocess=AS_STORED):
    dataset = open_dataset(spec, data_dir)
    return dataset.test_images(corruption, severity, seed=0, limit=limit, preprocess=preprocess)


def read_pixels(images):
    return images.read(np.arange(len(images)))


def read_rows(images):
    """Return (sample, label, pixels) for each image. The images may differ in size."""
    pixels = [images.read(np.array([position])).tolist() for position in range(len(images))]
    return list(zip(images.samples.tolist(), images.labels.tolist(), pixels, strict=True))
