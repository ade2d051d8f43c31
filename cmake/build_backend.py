"""setuptools' build backend, but for the torch of the environment that pip installs into.

An isolated build hides that environment, and would compile against whichever torch is newest.
"""

from setuptools.build_meta import *  # noqa: F403

from find_torch import OLDEST_MINOR, find_torch


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return [] if find_torch() else ["torch>={}.{}".format(*OLDEST_MINOR)]


get_requires_for_build_editable = get_requires_for_build_wheel


def get_requires_for_build_sdist(config_settings: object = None) -> list[str]:
    return []
