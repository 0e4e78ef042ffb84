"""Turn a model loader's downloads into `DownloadRequired` under `forbid_downloads`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import torch

from bench.data.download import Archive, DownloadRequired, PendingDownload, are_downloads_forbidden


def _make_error(url: str, size: int | None, directory: str | Path) -> DownloadRequired:
    return DownloadRequired([PendingDownload(Archive(url, "", size), Path(directory), is_downloaded=False)])


def _count_weight_bytes(network: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())


def _reject_torch_download(url: str, destination: str, *_arguments: object, **_keywords: object) -> NoReturn:
    raise _make_error(url, None, Path(destination).parent)


def check_download(url: str, size: int | None, directory: str | Path) -> None:
    """Raise `DownloadRequired` for `size` bytes from `url` into `directory` if downloads are forbidden."""
    if are_downloads_forbidden():
        raise _make_error(url, size, directory)


def check_drive_download(drive_id: str, path: Path, network: torch.nn.Module | None = None) -> None:
    """Raise `DownloadRequired` for the Google Drive checkpoint of `network` if downloads are forbidden."""
    size = None if network is None else _count_weight_bytes(network)
    check_download(f"https://drive.google.com/uc?id={drive_id}", size, path.parent)


@contextmanager
def intercept_downloads(spec: str, timm_name: str | None = None) -> Iterator[None]:
    """If downloads are forbidden, stop those of `torch.hub` and Hugging Face, which a user's factory may call too.

    Args:
        spec: The spec of the model that the block loads.
        timm_name: The model's name in timm, which gives the repository and the size of its weights.

    Raises:
        DownloadRequired: The block needed a download, even if it wrapped that error in another.
    """
    if not are_downloads_forbidden():
        yield
        return
    from unittest.mock import patch

    from huggingface_hub import constants
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        with (
            patch("torch.hub.download_url_to_file", _reject_torch_download),
            patch.object(constants, "HF_HUB_OFFLINE", True),
        ):
            yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, DownloadRequired | LocalEntryNotFoundError):
            cause = cause.__cause__
        if isinstance(cause, DownloadRequired):
            raise DownloadRequired(cause.downloads) from error
        if cause is None:
            raise
        if timm_name is None:
            raise _make_error(f"the Hugging Face files of {spec}", None, constants.HF_HUB_CACHE) from error
        import timm

        with torch.device("meta"):
            network = timm.create_model(timm_name)
        url = f"https://huggingface.co/{network.pretrained_cfg['hf_hub_id']}"  # type: ignore[index]
        raise _make_error(url, _count_weight_bytes(network), constants.HF_HUB_CACHE) from error
