"""KubeRay's schema of a RayJob, made strict: a field that it does not name is an error.

The CRD is over 1 MB, so only an excerpt is kept: the fields that launch/rayjob.yaml uses. After
giving that file another field, set KUBERAY_CRD to the path of ray.io_rayjobs.yaml, which is in
KubeRay's ray-operator/config/crd/bases, and run `python -m tests.support.kuberay`. With that
variable set, the tests use the whole CRD.
"""

import os
from functools import cache
from pathlib import Path

import yaml

from tests.support.command import ROOT

EXCERPT = Path(__file__).with_name("kuberay_rayjob_schema.yaml")
CREDIT = """\
# An excerpt of the RayJob CRD of KubeRay 1.6.0, https://github.com/ray-project/kuberay, by its
# authors, under the Apache License 2.0. kuberay.py has cut it down, and says how to renew it.
"""


@cache
def rayjob_schema():
    return _strict(_whole() if "KUBERAY_CRD" in os.environ else yaml.safe_load(EXCERPT.read_text()))


def _whole():
    crd = yaml.load(Path(os.environ["KUBERAY_CRD"]).read_text(), yaml.CSafeLoader)
    (version,) = (version for version in crd["spec"]["versions"] if version["name"] == "v1")
    return version["schema"]["openAPIV3Schema"]


def _strict(schema):
    strict = dict(schema)
    if "properties" in schema:
        strict["properties"] = {name: _strict(part) for name, part in schema["properties"].items()}
        strict["additionalProperties"] = False
    for key in ("items", "additionalProperties"):
        if key in schema:
            strict[key] = _strict(schema[key])
    return strict


def _excerpt(schema, values):
    """Return the part of a schema that describes these values."""
    kept = {key: part for key, part in schema.items() if not key.startswith("x-kubernetes-")}
    if "properties" in schema:
        kept["properties"] = {
            name: _excerpt(part, given)
            for name, part in schema["properties"].items()
            if (given := [value[name] for value in values if name in value])
        }
    if "items" in schema:
        kept["items"] = _excerpt(schema["items"], [item for value in values for item in value])
    return kept


if __name__ == "__main__":
    manifest = yaml.safe_load((ROOT / "launch/rayjob.yaml").read_text())
    text = yaml.safe_dump(_excerpt(_whole(), [manifest]), default_flow_style=None, width=200)
    EXCERPT.write_text(CREDIT + text)
