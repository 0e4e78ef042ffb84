"""The base class of clean datasets that store one image per file."""

from abc import abstractmethod
from dataclasses import replace

from bench.data.base import Images, Preprocess, clamp_limit
from bench.data.image_files import ImageFiles
from bench.data.listing import FileListing
from bench.data.shifts import CleanDataset


class FileDataset(CleanDataset):
    """A dataset whose subclass lists its files sorted by class. They are read in the fixed permutation."""

    @abstractmethod
    def test_files(self) -> FileListing:
        """List the files of the test split."""

    @abstractmethod
    def train_files(self) -> FileListing:
        """List the files of the source domain's training split."""

    def source_test_files(self) -> FileListing | None:
        """List the source domain's held-out files, or return None if there are none on disk."""
        return None

    def open_files(self, files: FileListing, preprocess: Preprocess) -> Images:
        """Return the images of `files`. Override this to adjust the model's `preprocess` for the dataset."""
        return ImageFiles(files, preprocess)

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return self.open_files(self.test_files().select(limit), preprocess)

    def train_images(self, preprocess: Preprocess) -> Images:
        return self.open_files(self.train_files().select(None), preprocess)

    def open_source_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return self.open_leading_files(self.train_files(), preprocess, limit)

    def source_test_images(self, preprocess: Preprocess, limit: int | None) -> Images | None:
        files = self.source_test_files()
        return None if files is None else self.open_leading_files(files, preprocess, limit)

    def open_leading_files(self, files: FileListing, preprocess: Preprocess, limit: int | None) -> Images:
        """Return up to `limit` (None: all) leading images of the fixed permutation of `files`."""
        return self.open_files(files.select(clamp_limit(limit, len(files))), preprocess)


class SquareCropDataset(FileDataset):
    """A dataset with the usual preprocessing of domain adaptation: a resize to 256 x 256, and a crop to 224."""

    def open_files(self, files: FileListing, preprocess: Preprocess) -> Images:
        return ImageFiles(files, replace(preprocess, size=preprocess.size or 224, crop=224 / 256), stretch=True)
