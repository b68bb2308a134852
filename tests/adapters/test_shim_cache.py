import ctypes

import pytest

from opconform import UsageError
from opconform.adapters.native import build_shared_library


@pytest.fixture
def source(tmp_path, monkeypatch):
    directory = tmp_path / "with a space"
    directory.mkdir()
    monkeypatch.setenv("OPCONFORM_CACHE", str(directory / "cache"))
    (directory / "value.h").write_text("#define VALUE 1\n")
    (directory / "shim.cpp").write_text(
        '#include "value.h"\nextern "C" int value() { return VALUE; }'
    )
    return directory / "shim.cpp"


def test_a_shim_is_built_once_for_each_content_of_its_headers(source):
    first_library = build_shared_library(source, [])
    build_time = first_library.stat().st_mtime_ns
    source.with_name("value.h").write_text("#define VALUE 2\n")
    assert ctypes.CDLL(str(build_shared_library(source, []))).value() == 2
    source.with_name("value.h").write_text("#define VALUE 1\n")
    assert build_shared_library(source, []) == first_library
    assert (first_library.stat().st_mtime_ns, ctypes.CDLL(str(first_library)).value()) == (
        build_time,
        1,
    )


def test_a_failed_build_reports_the_compiler_error(source):
    source.with_name("value.h").write_text("#error too old\n")
    with pytest.raises(UsageError, match=r"could not build shim\.cpp: .*too old"):
        build_shared_library(source, [])
