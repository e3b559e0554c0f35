"""A config's model, with the same initial weights in every process."""

import torch
from torch import nn

from trainer.config import Config
from trainer.models.config import DlrmConfig
from trainer.models.dcn_v2 import DcnV2
from trainer.models.dlrm import Dlrm


def feature_dims(config: Config) -> list[int]:
    return [config.tables[feature.table].dim for feature in config.features.values()]


def build_model(config: Config) -> nn.Module:
    """Build on the CPU, whose random numbers do not depend on the kind of GPU."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.run.seed)
        if isinstance(config.model, DlrmConfig):
            return Dlrm(config.model, config.data.dense_width, feature_dims(config))
        return DcnV2(config.model, config.data.dense_width, feature_dims(config))
