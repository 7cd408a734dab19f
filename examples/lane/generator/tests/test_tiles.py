import pytest
from tiles import tiles


def test_the_last_tile_may_be_partial():
    assert tiles(65, 64)[-1] == range(64, 65)


@pytest.mark.common
@pytest.mark.parametrize("length", [0, 63, 4097])
def test_tiles_cover_the_length(length):
    assert [index for tile in tiles(length, 64) for index in tile] == list(range(length))
