"""The README.md of a clean corpus. It declares every optional field, so `datasets` can load any mix of records."""

from collections.abc import Iterable

import yaml

_FEATURES = [
    {"name": "turns", "list": "string"},
    {"name": "text", "dtype": "string"},
    {"name": "source", "dtype": "string"},
    {"name": "roles", "list": "string"},
    {"name": "first_role", "dtype": "string"},
    {"name": "id", "dtype": "string"},
    {"name": "train_only", "dtype": "bool"},
    {"name": "system", "dtype": "string"},
    {"name": "domain", "dtype": "string"},
    {
        "name": "knowledge",
        "list": [
            *({"name": name, "dtype": "string"} for name in ("subject", "relation", "value")),
            {"name": "turn", "dtype": "int64"},
        ],
    },
]


def dataset_card(splits: Iterable[str]) -> str:
    files = [{"split": split, "path": f"{split}/part-*.jsonl"} for split in splits]
    header = {"configs": [{"config_name": "default", "data_files": files}], "dataset_info": {"features": _FEATURES}}
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n"
        "A corpus cleaned with PanGu-Dialogue. `report.html` says what it was made from and what was changed.\n"
        "The terms of its sources still apply to it.\n"
    )
