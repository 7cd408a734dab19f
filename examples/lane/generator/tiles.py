def tiles(length, tile):
    return [range(start, min(start + tile, length)) for start in range(0, length, tile)]
