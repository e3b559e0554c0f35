"""A cloud for Ray's real autoscaler. Its machines are processes here, and take a while to boot."""

import time

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

BOOT_SECONDS = 4


class SlowCloud(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments, **options):
        time.sleep(BOOT_SECONDS)
        super().create_node_with_resources_and_labels(*arguments, **options)
