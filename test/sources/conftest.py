from sources.files import folder  # noqa: F401
