"""Builds the full package, with the Cython core. `client/` builds the same one without it."""

import os
import runpy

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

HAS_BOUNDS_CHECKS = os.environ.get("SKERRY_BOUNDS_CHECK") == "1"
build_steps = runpy.run_path("scripts/build_steps.py")

setup(
    package_dir={"": "server"},
    packages=find_packages("server", exclude=["skerry.v1"]),
    package_data=build_steps["PACKAGE_DATA"],
    include_package_data=False,
    cmdclass=build_steps["COMMANDS"],
    ext_modules=cythonize(
        [Extension("skerry._native", ["native/_native.pyx"])],
        build_dir="build/checked" if HAS_BOUNDS_CHECKS else "build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": HAS_BOUNDS_CHECKS,
            "initializedcheck": HAS_BOUNDS_CHECKS,
            "wraparound": False,
            "cdivision": True,
        },
    ),
)
