import nibabel
import numpy as np
import pytest
from data.samples import AS_STORED, make_noise, read_pixels, save_image
from PIL import Image

import bench
from bench.corruptions.registry import unregister_corruptions
from bench.data.base import IGNORE_INDEX, Preprocess
from bench.data.digit_masks import MnistMasks
from bench.data.mask_folder import MaskFolderDataset
from bench.data.mri import Prostate, SpinalCord
from bench.data.visda import VisdaS
from bench.utils.errors import BenchError

GRAY_INPUT = Preprocess(channels=1)
MASK = np.array([[0, 0, 1], [2, 1, 0]], np.uint8)


def get_test_images(dataset, preprocess=AS_STORED, corruption="clean", limit=None):
    return dataset.test_images(corruption, int(corruption != "clean"), seed=0, limit=limit, preprocess=preprocess)


def read_all_masks(images):
    return images.read_masks(np.arange(len(images)))


def write_pair(root, mask=MASK, name="a", mask_name="{}.png"):
    save_image(root / f"images/{name}.png", make_noise(2, 3, 3))
    save_image(root / "masks" / mask_name.format(name), mask)
    return root


def write_nifti(path, voxels, voxel_mm=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([voxel_mm, voxel_mm, 3, 1])), path)


def test_brain_slices_keep_their_masks_and_patients(real_data):
    root = real_data / "brain-mri"
    dataset = MaskFolderDataset.from_spec(f"{root / 'DU'}::{root / 'CS'}")
    metadata, images = dataset.metadata, get_test_images(dataset, GRAY_INPUT)
    assert (metadata.name, metadata.task, metadata.classes) == ("DU-to-CS", "segmentation", ("0", "1"))
    assert (metadata.side, metadata.channels, metadata.held_out) == (128, 1, True)
    files = sorted(path.relative_to(root / "CS/images") for path in (root / "CS/images").glob("*/*"))
    patients = sorted({file.parent for file in files})
    for sample, volume, image, mask in zip(
        images.samples, images.volumes, read_pixels(images), read_all_masks(images), strict=True
    ):
        assert patients[volume] == files[sample].parent
        assert np.array_equal(image[..., 0], Image.open(root / "CS/images" / files[sample]))
        assert np.array_equal(mask, Image.open(root / "CS/masks" / files[sample]))
    assert (len(images), len(dataset.train_images(GRAY_INPUT))) == (42, 194)


def test_camvid_ignores_void_and_corrupts_only_images(real_data):
    dataset = MaskFolderDataset.from_spec(f"{real_data / 'camvid/day'}::{real_data / 'camvid/dusk'}:ignore=11")
    clean, noisy = get_test_images(dataset, limit=5), get_test_images(dataset, corruption="shot_noise", limit=5)
    assert len(dataset.metadata.classes) == 11 and len(set(clean.volumes)) == 5
    raw = np.stack([Image.open(path) for path in clean.pairs.masks.get_paths()])
    assert (raw == 11).any() and np.array_equal(read_all_masks(clean), np.where(raw == 11, IGNORE_INDEX, raw))
    assert np.array_equal(read_all_masks(noisy), read_all_masks(clean)) and np.array_equal(noisy.volumes, clean.volumes)
    assert not np.array_equal(read_pixels(noisy), read_pixels(clean))
    small = get_test_images(dataset, Preprocess(60), limit=5)
    assert read_pixels(small).shape == (5, 60, 60, 3) and np.array_equal(
        read_all_masks(small), read_all_masks(clean)[:, 1::3, 2::4]
    )


@pytest.mark.parametrize("kind", ["palette", "RGB", "RGBA", "16 bits", "suffix"])
def test_mask_can_use_any_lossless_encoding(tmp_path, kind):
    mask = Image.fromarray(MASK.astype(np.uint16) if kind == "16 bits" else MASK)
    if kind == "palette":
        mask.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0])
    mask = mask.convert(kind) if kind.startswith("RGB") else mask
    dataset = MaskFolderDataset.from_spec(
        str(write_pair(tmp_path, mask, mask_name="{}_mask.tif" if kind == "suffix" else "{}.png"))
    )
    assert np.array_equal(read_all_masks(get_test_images(dataset))[0], MASK) and not dataset.metadata.held_out


@pytest.mark.parametrize(
    ("values", "option", "expected"),
    [
        ([0, 255, 0], "", [0, 1, 0]),
        ([0, 255, 1], "", [0, IGNORE_INDEX, 1]),
        ([0, 1, 2], ":ignore=0", [IGNORE_INDEX, 0, 1]),
        ([0, 1, 3], "", [0, 1, 3]),
    ],
)
def test_mask_values_map_to_classes(tmp_path, values, option, expected):
    dataset = MaskFolderDataset.from_spec(f"{write_pair(tmp_path, np.array([values] * 2, np.uint8))}{option}")
    assert read_all_masks(get_test_images(dataset))[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"mask_name": "other.png"}, r"no mask(.|\n)*a\.png"),
        ({"mask_name": "{}.jpg"}, "JPEG compression"),
        ({"mask": make_noise(2, 3, 3)}, "it has colors"),
        ({"mask": MASK.T.copy()}, "differ in size"),
        ({"mask": MASK + 1}, "contains the value 3.*ignore=3"),
        ({"mask": MASK.astype(np.uint16) * 256}, "from 0 to 255"),
    ],
)
def test_invalid_mask_is_rejected(tmp_path, target, message):
    with pytest.raises(BenchError, match=message):
        MaskFolderDataset.from_spec(f"{write_pair(tmp_path / 'source')}::{write_pair(tmp_path / 'target', **target)}")


def test_invalid_spec_is_rejected(tmp_path):
    with pytest.raises(BenchError, match="images/ and masks/"):
        MaskFolderDataset.from_spec(str(tmp_path))
    with pytest.raises(BenchError, match="one number"):
        MaskFolderDataset.from_spec(f"{write_pair(tmp_path)}:ignore=void")
    with pytest.raises(BenchError, match=r"\[0, 100, 200\]\. Number"):
        MaskFolderDataset.from_spec(str(write_pair(tmp_path, MASK * 100)))


def test_fingerprint_depends_on_masks_and_slices_are_in_numeric_order(tmp_path):
    for name in ("p/10", "p/2"):
        write_pair(tmp_path, name=name)
    old_images = get_test_images(MaskFolderDataset.from_spec(str(tmp_path)))
    assert dict(zip(old_images.samples, old_images.pairs.images.names, strict=True)) == {0: "p/2.png", 1: "p/10.png"}
    old_fingerprint = old_images.fingerprint
    write_pair(tmp_path, 2 - MASK, "p/2")
    assert get_test_images(MaskFolderDataset.from_spec(str(tmp_path))).fingerprint != old_fingerprint
    with pytest.raises(BenchError, match="changed during the run"):
        old_images.prepare()


def test_visda_s_maps_raw_ids_at_512_by_256(tmp_path):
    raw = np.array([[7, 33], [0, 26]], np.uint8)
    save_image(tmp_path / "GTA5/images/00001.png", make_noise(9, 16, 3))
    save_image(tmp_path / "GTA5/labels/00001.png", Image.fromarray(raw).convert("P"))
    save_image(tmp_path / "cityscapes/leftImg8bit/train/ulm/ulm_0_leftImg8bit.png", make_noise(8, 16, 3))
    save_image(tmp_path / "cityscapes/gtFine/train/ulm/ulm_0_gtFine_labelIds.png", raw)
    save_image(tmp_path / "cityscapes/gtFine/train/ulm/ulm_0_gtFine_color.png", make_noise(2, 2, 3))
    dataset = VisdaS(tmp_path)
    for images in (get_test_images(dataset), dataset.train_images(AS_STORED)):
        assert images.fingerprint and read_pixels(images).shape == (1, 256, 512, 3)
        assert np.array_equal(read_all_masks(images)[0], np.kron([[0, 18], [IGNORE_INDEX, 13]], np.ones((128, 256))))
    with pytest.raises(BenchError, match="Register at"):
        get_test_images(VisdaS(tmp_path, "val"))


def test_spinal_cord_is_scaled_cropped_and_majority_voted(tmp_path, capsys):
    root, voxels = tmp_path / "spinal-cord/training-data", np.full((8, 8, 3), 100)
    voxels[2:6, 2:6], voxels[0, 0] = [100, 120, 180], 200
    write_nifti(root / "site2-sc01-image.nii.gz", voxels, voxel_mm=12.5)
    write_nifti(root / "site2-sc11-image.nii.gz", voxels)
    for rater, votes in enumerate([(2, 0, 1), (2, 1, 2), (1, 1, 2), (1, 2, 2)], 1):
        write_nifti(root / f"site2-sc01-mask-r{rater}.nii.gz", np.broadcast_to(votes, voxels.shape))
    images = get_test_images(SpinalCord(tmp_path, "2"))
    order = images.samples.argsort()
    assert images.read(order).shape == (3, 256, 256, 1) and "1 volume without masks" in capsys.readouterr().err
    assert [np.unique(plane).tolist() for plane in images.read(order)] == [[0], [51], [204]]
    assert [np.unique(plane).tolist() for plane in images.read_masks(order)] == [[2], [1], [2]]
    with pytest.raises(BenchError, match="no labeled volume of site 3"):
        get_test_images(SpinalCord(tmp_path))
    (root / "site2-sc01-mask-r4.nii.gz").write_text("<html>")
    with pytest.raises(BenchError, match=r"r4\.nii\.gz is damaged"):
        get_test_images(SpinalCord(tmp_path, "2"))


def test_prostate_merges_zones_and_separates_sites(tmp_path):
    root = tmp_path / "prostate"
    for slice_count, site in enumerate(["RUNMC", "BMC", "HK"], 2):
        write_nifti(root / site / "Case00.nii.gz", make_noise(2, 3, slice_count))
        suffix = "Segmentation" if site == "BMC" else "segmentation"
        write_nifti(root / site / f"Case00_{suffix}.nii.gz", np.dstack([MASK] * slice_count))
    dataset = Prostate(tmp_path, "f")
    train, old_fingerprint = dataset.train_images(Preprocess(6)), get_test_images(dataset).fingerprint
    assert dataset.metadata.name == "prostate:F" and np.bincount(train.volumes).tolist() == [2, 3]
    assert (read_all_masks(train) == np.kron(MASK > 0, np.ones((3, 2)))).all()
    write_nifti(root / "HK/Case00_segmentation.nii.gz", np.ones((2, 3, 4)))
    assert get_test_images(Prostate(tmp_path, "F")).fingerprint != old_fingerprint
    write_nifti(root / "HK/Case01.nii.gz", make_noise(2, 3, 4))
    with pytest.raises(BenchError, match=r"Case01\.nii\.gz has no mask"):
        get_test_images(Prostate(tmp_path, "F"))
    with pytest.raises(BenchError, match="target site"):
        Prostate(tmp_path, "A")


FOREGROUND = MASK == 1


def write_encoded_masks(root, encodings):
    """Write FOREGROUND once per encoding: the foreground's value, or True for a 1-bit file."""
    for index, value in enumerate(encodings):
        write_pair(root, FOREGROUND if value is True else FOREGROUND * np.uint8(value), str(index))
    return root


@pytest.mark.parametrize(
    ("source", "target", "is_ambiguous"),
    [
        ([255, True], [255], False),
        ([True], [255, True], False),
        ([255], [True], False),
        ([1, True], [True], False),
        ([1], [255], True),
        ([255], [1], True),
        ([1, 255], [1], True),
        ([1], [1, 255], True),
    ],
)
def test_mixed_mask_encodings_keep_the_foreground(tmp_path, source, target, is_ambiguous):
    spec = f"{write_encoded_masks(tmp_path / 'source', source)}::{write_encoded_masks(tmp_path / 'target', target)}"
    if is_ambiguous:
        with pytest.raises(BenchError, match=r"two encodings.*:ignore=none.*:ignore=255"):
            MaskFolderDataset.from_spec(spec)
    dataset = MaskFolderDataset.from_spec(spec + ":ignore=none" * is_ambiguous)
    assert len(dataset.metadata.classes) == 2
    for images in get_test_images(dataset), dataset.train_images(AS_STORED):
        assert (read_all_masks(images) == FOREGROUND).all()


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_splits_are_not_volumes(tmp_path, layout):
    for seed, name in enumerate(["train/a", "train/b", "train/c", "val/d", "val/e", "test/f"]):
        split, stem = name.split("/")
        save_image(tmp_path / layout.format(kind="images", split=split) / f"{stem}.png", make_noise(2, 3, seed=seed))
        if split != "test":
            save_image(tmp_path / layout.format(kind="masks", split=split) / f"{stem}.png", MASK)
    dataset = MaskFolderDataset.from_spec(str(tmp_path))
    assert (dataset.metadata.name, dataset.metadata.metric, dataset.metadata.held_out) == (tmp_path.name, "miou", True)
    assert sorted(get_test_images(dataset).pairs.images.names) == ["d.png", "e.png"]
    assert len(dataset.source_images(AS_STORED, None)) == 3


def test_twelve_bit_slices_are_rescaled(tmp_path):
    pixels = make_noise(2, 2)
    save_image(tmp_path / "images/a.png", pixels.astype(np.uint16) * 16)
    save_image(tmp_path / "masks/a.png", np.eye(2, dtype=np.uint8))
    for preprocess in GRAY_INPUT, Preprocess(2, channels=1):
        images = get_test_images(MaskFolderDataset.from_spec(str(tmp_path)), preprocess)
        assert np.array_equal(read_pixels(images)[0, ..., 0], pixels)


@pytest.mark.parametrize("corruption", ["elastic_transform", "shear", "rotate", "scale", "translate"])
def test_geometric_corruption_moves_the_strokes_with_the_digits(corruption):
    clean, moved = (get_test_images(MnistMasks(), GRAY_INPUT, name, 20) for name in ("clean", corruption))
    is_stroke = read_pixels(moved)[..., 0] >= 128
    moved_error, unmoved_error = ((is_stroke != (read_all_masks(images) > 0)).mean() for images in (moved, clean))
    assert moved_error < unmoved_error / 3
    assert np.array_equal(read_all_masks(moved).max((1, 2)), read_all_masks(clean).max((1, 2)))


@pytest.mark.parametrize("preprocess", [AS_STORED, GRAY_INPUT])
def test_user_corruption_can_move_masks(tmp_path, request, preprocess):
    request.addfinalizer(lambda: unregister_corruptions(lambda module_name: module_name == __name__))
    bench.corruption("roll", geometric=True)(lambda image, severity, rng: np.roll(image, rng.integers(1, 7), 1))
    mask = np.array([[0, 1, 2, 3, 4, 5, IGNORE_INDEX]] * 2, np.uint8)
    for index in range(4):
        save_image(tmp_path / f"images/{index}.png", mask)
        save_image(tmp_path / f"masks/{index}.png", mask)
    images = get_test_images(MaskFolderDataset.from_spec(str(tmp_path)), preprocess, "roll")
    assert (
        np.array_equal(read_all_masks(images), read_pixels(images)[..., 0]) and (read_all_masks(images) != mask).all()
    )
