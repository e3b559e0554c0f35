"""The `model` section of the config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trainer.section import Count, Section, listed

Widths = Annotated[list[Count], BeforeValidator(listed)]


class DlrmConfig(Section):
    name: Literal["dlrm"] = "dlrm"
    bottom: Widths = [64]
    top: Widths = [256, 128]


class DcnV2Config(Section):
    name: Literal["dcn_v2"] = "dcn_v2"
    bottom: Widths = [64]
    cross_layers: Count = 2
    cross_rank: Count = 64
    top: Widths = [256, 128]


def _name_by_default(section: Any) -> Any:
    if isinstance(section, dict) and section.get("name") is None:
        return section | {"name": "dcn_v2"}
    return section


ModelConfig = Annotated[
    DlrmConfig | DcnV2Config, Field(discriminator="name"), BeforeValidator(_name_by_default)
]
