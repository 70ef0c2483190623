"""Packaging. The metadata lives in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

here = Path(__file__).parent
config = ConfigParser()
config.read(here / "settings.ini", encoding="utf-8")
settings = config["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=settings["keywords"].split(),
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["mindcraft_tl", "mindcraft_tl.*"]),
    package_data={"mindcraft_tl": ["py.typed", "__init__.pyi"], "": ["*.js", "*.css", "*.bib"]},
    install_requires=settings["requirements"].split(),
    extras_require={name: value.split() for name, value in config["extras"].items() if name not in settings},
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
