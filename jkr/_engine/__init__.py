"""All that is hot: tiled passes over pairs, neighbour search and the local solve."""
