"""Running an ``Executable``: one native call for a region, on a pool of threads."""
