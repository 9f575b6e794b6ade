import json

from ckptforge_workers import convert


def resize(source, output, **fields):
    return convert({"source": source, "steps": [{"op": "interpolate_positions", **fields}], "output": output})


def read_json(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def write_json(folder, name, document):
    (folder / name).write_text(json.dumps(document))
