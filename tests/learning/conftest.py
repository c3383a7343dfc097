import pytest

from tests.learning.harness import Trial


@pytest.fixture
def trial(upstream, tmp_path):
    return Trial(upstream, tmp_path)
