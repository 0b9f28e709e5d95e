"""Maps the three packages to their folders; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = {"kronos_rt": ".", "kronos_kernels": "kernels", "kronos_export": "export"}

setup(
    packages=[
        package for name, folder in FOLDERS.items() for package in find_packages(folder, include=[name, f"{name}.*"])
    ],
    package_dir={name: f"{folder}/{name}".removeprefix("./") for name, folder in FOLDERS.items()},
)
