import pytest


@pytest.fixture(scope="module", autouse=True)
def cache_directory(tmp_path_factory):
    """Tests never read or write the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANC_CACHE_DIR", str(directory := tmp_path_factory.mktemp("cache")))
        yield directory
