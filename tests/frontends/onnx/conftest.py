from tests.support.mending import nothing_is_mended  # noqa: F401
