"""Tell a store's own runs from runs that were merged into it by copying.

Each run record names its origin: the user and the directory that it was written in. An id file would be overwritten
by a merge, and a path changes when a project moves, so the directory is identified by its inode.
"""

import getpass
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from bench.utils.files import hash_json


class Origin(TypedDict):
    """The store in which a run record was written. `id` is the result of `get_store_id`."""

    id: str
    user: str  # a hash of the user name
    ancestors: list[str]  # the ids of the stores that this store was copied from


UNKNOWN_ORIGIN = Origin(id="", user="", ancestors=[])  # of records that name none


def _hash_user_name() -> str:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return hash_json(getpass.getuser())
    return hash_json("")


def get_store_id(directory: Path) -> str:
    """Return the id under which the current user writes to the existing store `directory`."""
    return hash_json([_hash_user_name(), directory.stat().st_ino])


def assign_owners(origins: list[Origin], store_id: str) -> dict[str, str]:
    """Map each id to the store that continues its runs: `store_id` if possible, else the latest descendant.

    Args:
        origins: The origins of the run records, oldest first.
        store_id: The id of the store that is being read.
    """
    ordered_origins = sorted(origins, key=lambda origin: origin["id"] == store_id)
    return {member: origin["id"] for origin in ordered_origins for member in (*origin["ancestors"], origin["id"])}


def make_origin(origins: Iterable[Origin], store_id: str) -> Origin:
    """Return the origin for a new run record.

    The first run in a copied store continues the same user's earlier runs, unless those come from several stores.
    """
    user = _hash_user_name()
    user_origins = [origin for origin in origins if origin["user"] in (user, "")]
    if previous := next((origin for origin in user_origins if origin["id"] == store_id), None):
        return previous
    owners = assign_owners(user_origins, store_id)
    return Origin(id=store_id, user=user, ancestors=sorted(owners) if len(set(owners.values())) == 1 else [])
