import pytest

from tests.helpers import AIDS, documents
from tests.inference.engines import model_for


@pytest.fixture(scope="session")
def text(database):
    return database.tokenizer.encode("".join(document.text for document in documents(5)))


@pytest.fixture(scope="session")
def model(database):
    return model_for(database, **AIDS)
