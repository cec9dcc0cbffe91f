import pytest

from tests.support.apptainer import converted
from tests.support.router import haproxy, router_image


@pytest.fixture
def routed(request):
    """A function from a stand to the settings with which it finds its router."""

    def settings(stand):
        haproxy()
        if not stand.image:
            return {}
        image = router_image(request.getfixturevalue("docker_client"))
        return {"router_image": image if stand.runtime == "docker" else converted(image)}

    return settings
