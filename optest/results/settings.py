"""The options of a test run. The pytest plugin sets them; elsewhere the defaults hold."""

from dataclasses import dataclass


@dataclass
class Settings:
    places: tuple[str, ...] | None = None
    """Checks on any other place are skipped. None allows all."""
    dtypes: tuple[str, ...] | None = None
    """Checks in any other dtype are skipped. None allows all."""
    seed: int = 0
    """Mixed with each test's id to give that test's seed."""
    fuzz: int = 20
    """Examples that each fuzz test tries."""
    huge: bool = False
    """Whether the cases past 2^31 elements run."""
    sanitize: str | None = None
    """The tool of compute-sanitizer that watches this process, if one does."""
    case_dir: str = ".optest/cases"
    """Where failing generated cases are saved."""
    root: str = "."
    """The folder that `node_id` starts from."""
    node_id: str | None = None
    """The running pytest test, for seeds and for the command that reruns it."""


settings = Settings()
