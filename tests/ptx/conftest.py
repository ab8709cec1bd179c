import shutil

import pytest
from stand_in import FOLDER
from translate import compile_for_host

from processes import copy_package


@pytest.fixture(scope="session")
def ptx():
    return (FOLDER / "shipped.ptx").read_text()


@pytest.fixture(scope="session")
def kernels(ptx):
    compile_for_host(ptx, FOLDER / "shipped.so")
    return FOLDER / "shipped.so"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with a copy of the package whose extension has the stand-in."""
    package = copy_package(tmp_path_factory.mktemp("site"))
    for extension in package.glob("*.so"):
        shutil.copy(FOLDER / "_core.so", extension)
    return package.parent
