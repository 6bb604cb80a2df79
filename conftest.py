"""Shared by tests/ and examples/."""

import os

# Tests run in parallel, and their arrays are small. These must be set before the libraries load.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest  # noqa: E402
from hypothesis import settings as hypothesis_settings  # noqa: E402

from optest.results.settings import settings  # noqa: E402

hypothesis_settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis_settings.load_profile("seeded")


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """For tests whose kernels fail on purpose: their saved cases do not belong in the checkout."""
    monkeypatch.setattr(settings, "case_dir", str(tmp_path / "cases"))
