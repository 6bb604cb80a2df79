"""The GPU extras ask for what the operators use, and no more."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
    "optional-dependencies"
]


@pytest.fixture(params=[12, 13])
def major(request):
    return request.param


@pytest.fixture
def requirements(major):
    return {requirement.name: requirement for requirement in map(Requirement, EXTRAS[f"cuda{major}"])}


def test_the_frontend_has_handles_and_does_not_bring_cutlass(requirements):
    versions = ["1.27.0", "1.28.0", "1.29.0", "1.35.1"]
    assert list(requirements["nvidia-cudnn-frontend"].specifier.filter(versions)) == ["1.28.0"]


def test_only_the_libraries_in_use_are_asked_for(requirements, major):
    extras = {name: requirement.extras for name, requirement in requirements.items() if requirement.extras}
    assert extras == {"cuda-toolkit": {"cublas", "cudart", "nvrtc"}, "cuda-core": {f"minimal-sysctk{major}"}}


@pytest.mark.parametrize("name", ["cuda-toolkit", "cuda-bindings"])
def test_an_extra_keeps_to_its_cuda_version(requirements, major, name):
    assert list(requirements[name].specifier.filter(["11.9", "12.9", "13.9", "14.9"])) == [f"{major}.9"]
