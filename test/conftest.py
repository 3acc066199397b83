"""Keeps every pytest suite out of the user's cache."""

import pytest


@pytest.fixture(autouse=True, scope="session")
def _scratch_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # Few compiles repeat, and a store takes longer the more entries there are.
        patch.setenv("KILN_CACHE_SIZE", "2M")
        yield
