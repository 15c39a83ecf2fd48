import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test may look for real cloud credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
)
# Tests write thousands of tiny files, and none has to outlive a power cut.
os.environ.setdefault("VOLPROC_FSYNC", "0")


@pytest.fixture(scope="session")
def real_data():
    """The folder of other people's files, which is not part of the repository."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("VOLPROC_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no real test data at {folder}; set VOLPROC_TEST_DATA")
    return folder
