"""Find the state dict in a weights file, and load it strictly."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from bench.models.torch_file import CORRUPT_FILE_HINT, RESAVE_HINT, Placeholder, read_torch_file
from bench.utils.errors import BenchError
from bench.utils.files import DIGEST_LENGTH

type StateDict = dict[str, Tensor]
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "net")
MAX_NESTING_DEPTH = 3
AVERAGED_KEY_PATTERN = re.compile(r"(?<![a-z])(ema|swa|averaged)(?![a-z])", re.IGNORECASE)
# The buffers of losses and metrics, such as `criterion.weight`, and the counters of weight averages.
TRAINING_STATE_PATTERN = re.compile(
    r"([a-z]+_)*(loss(es)?|criterion|metrics?|acc|accuracy)(_\w+)?\..+|n_averaged|num_updates", re.IGNORECASE
)


def read_header(path: Path) -> dict[str, str]:
    """Return the metadata in the header of a safetensors file, or an empty dict for any other file."""
    if not path.is_file():
        raise BenchError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() != ".safetensors":
        return {}
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise BenchError(f"Cannot read {path} as safetensors ({error}). {CORRUPT_FILE_HINT}") from error


def read_weights(path: Path) -> StateDict:
    """Return the state dict that a safetensors or PyTorch file provides by default."""
    state_dicts = read_state_dicts(path)
    return state_dicts[select_state_dict_key(state_dicts, None, path)]


def read_state_dicts(path: Path) -> dict[str, StateDict]:
    """Return each state dict of a safetensors or PyTorch file by its dotted key, which is empty at the top level."""
    read_header(path)  # Rejects a missing file and a corrupt safetensors file.
    content = load_file(path) if path.suffix.lower() == ".safetensors" else read_torch_file(path)
    if state_dicts := dict(_find_state_dicts(content, ())):
        return state_dicts
    values = [content, *(content.values() if isinstance(content, Mapping) else ())]
    if any(isinstance(value, Placeholder) for value in values):
        raise BenchError(
            f"{path} contains pickled Python objects and no state dict. Loading those could run arbitrary code. "
            + RESAVE_HINT
        )
    raise BenchError(f"{path} contains no state dict. Save one with torch.save(model.state_dict(), FILE).")


def _find_state_dicts(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, StateDict]]:
    if not isinstance(content, Mapping) or len(keys) > MAX_NESTING_DEPTH:
        return
    entries = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    if len(tensors) == len(content) or any("." in key for key in tensors):
        tensors = _strip_wrappers(tensors)
        # A training module can hold both the network and its averaged copy.
        for name in sorted(filter(AVERAGED_KEY_PATTERN.search, {key.partition(".")[0] for key in tensors})):
            yield from _find_state_dicts(select_prefix(f"{name}.", tensors), (*keys, name))
            tensors = {key: tensor for key, tensor in tensors.items() if key.partition(".")[0] != name}
        if tensors:
            yield ".".join(keys), _strip_wrappers(tensors)
    for key, value in entries.items():
        yield from _find_state_dicts(value, (*keys, key))


def _strip_wrappers(state_dict: StateDict) -> StateDict:
    """Remove training state, and each prefix that all keys share, such as `module.` or `backbone.`."""
    state_dict = {key: tensor for key, tensor in state_dict.items() if not TRAINING_STATE_PATTERN.fullmatch(key)}
    prefixes = {key.partition(".")[0] for key in state_dict}
    if len(prefixes) == 1 and all("." in key for key in state_dict):
        return _strip_wrappers(select_prefix(f"{prefixes.pop()}.", state_dict))
    return state_dict


def select_state_dict_key(state_dicts: Mapping[str, StateDict], selection: str | None, path: Path) -> str:
    """Return the key of the state dict to load. Raise `BenchError` unless exactly one matches.

    Args:
        state_dicts: The result of `read_state_dicts`.
        selection: The spec's `weights` option: "plain", "ema" or a key. None prefers plain weights to averaged ones.
        path: The file, for error messages.
    """
    # The keys of a network name its layers, unlike those of a dict of scores.
    keys = [key for key, tensors in state_dicts.items() if any("." in name for name in tensors)] or [*state_dicts]
    averaged_keys = [key for key in keys if AVERAGED_KEY_PATTERN.search(key)]
    plain_keys = [key for key in keys if key not in averaged_keys]
    wrapper_keys = [key for name in ("", *WRAPPER_KEYS) for key in plain_keys if key.partition(".")[0] == name]
    plain_keys = [key for key in wrapper_keys if set(key.split(".")) <= {"", *WRAPPER_KEYS}][:1] or plain_keys
    keys_by_selection = {None: plain_keys or averaged_keys, "plain": plain_keys, "ema": averaged_keys}
    matches = keys_by_selection.get(selection, [key for key in keys if key == selection])
    if len(matches) != 1:
        condition = f" that match weights={selection}" if selection else ""
        options = " or ".join(f":weights={key or 'plain'}" for key in keys)
        raise BenchError(f"{path} contains {len(matches)} state dicts{condition}. Select one with {options}.")
    return matches[0]


def select_prefix(prefix: str, state_dict: StateDict) -> StateDict:
    """Return the entries whose keys start with `prefix`, with that prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}


def load_strictly(network: nn.Module, state_dict: StateDict, error_prefix: str) -> None:
    """Copy `state_dict` into `network`, which keeps its dtypes.

    Raises:
        BenchError: If any key or shape differs. The message starts with `error_prefix`.
    """
    expected = network.state_dict()
    # Older files lack this counter, which no prediction depends on.
    actual = {key: tensor for key, tensor in expected.items() if key.endswith("num_batches_tracked")} | state_dict
    mismatches = {
        "missing": [key for key in expected if key not in actual],
        "unexpected": [key for key in actual if key not in expected],
        "with a different shape": [
            f"{key} is {list(actual[key].shape)}, not {list(expected[key].shape)}"
            for key in expected
            if key in actual and actual[key].shape != expected[key].shape
        ],
    }
    if summaries := [f"{len(keys)} {kind} (such as {keys[0]})" for kind, keys in mismatches.items() if keys]:
        raise BenchError(
            f"{error_prefix}. Tensors: {'; '.join(summaries)}. Check the architecture, "
            "or load a custom network through FILE.py:factory."
        )
    network.load_state_dict(actual)


def hash_weights(module: nn.Module) -> str:
    """Return a hash of every parameter and buffer of `module`, independent of the memory format."""
    hasher = hashlib.sha256()
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:DIGEST_LENGTH]
