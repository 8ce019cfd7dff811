import pytest

from edgedet.cuda.driver import Gpu


@pytest.fixture
def gpu():
    """A `Gpu` whose context is current."""
    opened = Gpu()
    with opened.current():
        yield opened
    opened.close()
