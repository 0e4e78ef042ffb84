import pytest

from bench.data import digest_cache


@pytest.fixture
def immediate_digest_cache(monkeypatch):
    """Cache the hashes of files that were just written, as if they were older."""
    monkeypatch.setattr(digest_cache, "MIN_FILE_AGE_SECONDS", -60)
