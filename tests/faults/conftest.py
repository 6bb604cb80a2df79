import pytest

from optest.settings import settings


@pytest.fixture(autouse=True)
def failing_cases_saved_elsewhere(monkeypatch, tmp_path_factory):
    """Planted faults fail on purpose, so their cases do not belong in the checkout."""
    monkeypatch.setattr(settings, "case_dir", str(tmp_path_factory.getbasetemp() / "planted"))
