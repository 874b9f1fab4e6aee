"""This module holds labels as a source lists them, before their classes are checked and numbered."""

from typing import NamedTuple

from selftaught.data.files import Files


class Listing(NamedTuple):
    """This holds the labelled files, with the label and the group of each as typed. A group may be blank."""

    files: Files
    labels: list[str]
    groups: list[str]
    inferred: bool = False  # the groups are from a column such as patient_id, which no flag named
