"""Provide the `PatchMixture` of a source domain: the shipped one, or one that is fitted once and cached on disk."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

import bench
from bench.hashing.code import hash_code
from bench.methods.shared.patch_mixture import PATCH_SIZE, PatchMixture, center_patches, fit_mixture
from bench.models.shipped import WEIGHTS_DIRECTORY
from bench.utils.files import get_cache_directory, hash_text, lock_file, write_file

PATCHES_PER_IMAGE = 50
MAX_JOINT_CHANNELS = 4
# The name ends with `hash_text` of the content, so that another file changes the keys of the cells.
SHIPPED_MIXTURE = WEIGHTS_DIRECTORY / "cifar10" / "patch-prior-6d017c558c37a6c3620c.safetensors"

type ReadImages = Callable[[int], Iterable[Tensor]]


def load_shipped_mixture() -> PatchMixture:
    """Return the mixture that `load_or_fit_mixture` gives for CIFAR-10's first 10,000 training images."""
    return PatchMixture(**load_file(SHIPPED_MIXTURE))


def load_or_fit_mixture(read_images: ReadImages, image_count: int) -> PatchMixture:
    """Return the mixture of the batches `read_images(image_count)`. It is fitted unless the cache directory has it."""
    patches = sample_patches(read_images, image_count)
    key = hash_text(hash_code(fit_mixture) + str(patches.shape) + hashlib.sha256(patches.numpy().data).hexdigest())
    path = get_cache_directory() / "patch-priors" / f"{key}.safetensors"
    with lock_file(path, "another process that fits the same patch prior"):
        if not path.exists():
            write_file(path, save({name: value.contiguous() for name, value in asdict(fit_mixture(patches)).items()}))
    return PatchMixture(**load_file(path))


def sample_patches(read_images: ReadImages, image_count: int) -> Tensor:
    """Return `PATCHES_PER_IMAGE` × `image_count` centered patches on the CPU, even if there are fewer images.

    They have one channel if the images are gray or have more than `MAX_JOINT_CHANNELS` channels.
    """
    patch_count = PATCHES_PER_IMAGE * image_count
    patches = _crop_patches(read_images(image_count), PATCHES_PER_IMAGE)
    if len(patches) < patch_count:
        patches = _crop_patches(read_images(image_count), PATCHES_PER_IMAGE * patch_count // len(patches))
    if patches.shape[1] > MAX_JOINT_CHANNELS or (patches == patches[:, :1]).all():
        indices = torch.arange(len(patches))
        patches = patches[indices, indices % patches.shape[1], None]
    return center_patches(patches)


def _crop_patches(batches: Iterable[Tensor], count_per_image: int) -> Tensor:
    generator, patches = np.random.RandomState(0), []  # its draws do not depend on the batch size
    for images in batches:
        if min(images.shape[2:]) < PATCH_SIZE:
            raise bench.BenchError(
                f"A patch prior needs source images of at least {PATCH_SIZE} × {PATCH_SIZE} pixels, but got "
                f"{images.shape[2]} × {images.shape[3]}. Use a model with a larger input."
            )
        windows = images.cpu().unfold(2, PATCH_SIZE, 1).unfold(3, PATCH_SIZE, 1)
        positions = generator.random_sample((len(images), count_per_image, 2)) * tuple(windows.shape[2:4])
        rows, columns = torch.from_numpy(positions).long().unbind(2)
        patches.append(windows[torch.arange(len(images))[:, None], :, rows, columns].flatten(0, 1))
    return torch.cat(patches)
