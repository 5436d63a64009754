"""Finds the names of the classes in a data set's `ClassLabel` columns, whose cells hold only the classes' numbers."""

import json
from collections.abc import Mapping

ClassNames = Mapping[str, list[str]]  # by column


def class_names_of_features(features: object) -> ClassNames:
    """Return the names in `Features.to_dict()` of the `datasets` library. A column may also hold lists of classes."""
    if not isinstance(features, dict):
        return {}
    by_column = {}
    for column, feature in features.items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names = feature.get("names")
            if isinstance(names, list):
                by_column[column] = [str(name) for name in names]
    return by_column


def class_names_of_metadata(metadata: Mapping[bytes, bytes] | None) -> ClassNames:
    """Return the names that `datasets` has stored in the metadata of a Parquet or Arrow file, if it wrote the file."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}
    return class_names_of_features(features)
