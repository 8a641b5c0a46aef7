import pytest

from tests.training.runs import train


@pytest.fixture(scope="session")
def plain(database, tmp_path_factory):
    """Ten unbroken steps in one process."""
    out = tmp_path_factory.mktemp("plain") / "run"
    train(database.path, out)
    return out
