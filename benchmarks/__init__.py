"""Each module without a leading underscore is a benchmark: `./run bench NAME` prints JSON on its last line."""
