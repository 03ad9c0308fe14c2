import pytest


@pytest.fixture(params=["reference", "tiled", "native"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param
