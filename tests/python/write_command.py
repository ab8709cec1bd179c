"""What the tests of `shardinit write` share, besides the fixture `write`."""

import json


def saved_config():
    with open("out/config.json") as file:
        return json.load(file)


def make_folder(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))


def settings(fields):
    return [
        part for name, value in fields.items() for part in ("--set", f"{name}={json.dumps(value)}")
    ]
