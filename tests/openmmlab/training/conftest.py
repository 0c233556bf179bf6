import pytest

from tests.openmmlab.training.helpers import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
